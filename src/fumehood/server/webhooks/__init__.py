"""Signed webhooks, each of which queues a task that the server's owner has laid down."""
