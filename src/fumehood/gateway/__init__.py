"""The one way out. It is handed streams from inside, and it judges, records and forwards what they carry."""
