"""A checkout as a verified sequence. benchmarks/payments.py runs it against a service that misbehaves."""

from fumehood import Sequence, Step

CURL = "curl --silent --show-error --fail --max-time 30"


def transfer(name, url, order, *, keyed, **more):
    """The service's own record says what has happened. The reply to the POST is only an acknowledgement."""
    key = '--header "Idempotency-Key: $IDEMPOTENCY_KEY"' if keyed else ""
    return Step(
        name,
        action=f"{CURL} {key} --json @invoice.json {url}/{order}",
        probe=f"{CURL} {url}/{order}/status",
        check=lambda step: step.box.exec(f"{CURL} {url}/{order}/amount").stdout == "1200",
        key=f"{name}-{order}" if keyed else None,
        needs=f"POST {url}/{order}",
        **more,
    )


def checkout(order, service, policy, *, keyed=True, patience=60, **options):
    manner = {"keyed": keyed, "patience": patience}
    refund = transfer("refund", f"{service}/refunds", order, **manner)
    steps = [
        Step("invoice", """echo '{"cents": 1200}' > invoice.json""", "test -s invoice.json", repeatable=True),
        transfer("pay", f"{service}/payments", order, cost=12, compensate=refund, **manner),
        Step(
            "label",
            action="echo paid > label.txt",
            check="test -s label.txt && test -s invoice.json",
            precondition=f"{CURL} {service}/stock/{order}",
            repeatable=True,
        ),
    ]
    return Sequence(f"order-{order}", steps, policy, max_cost=50, **options)
