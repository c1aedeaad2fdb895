#!/bin/sh
# Usage: send.sh URL DELIVERY-ID JSON
now=$(date +%s)
signature=$(printf '%s' "$2.$now.$3" | openssl dgst -sha256 -hmac "$TICKETS_SECRET" -binary | base64)
curl -sS "$1" --data-raw "$3" -H "webhook-id: $2" -H "webhook-timestamp: $now" -H "webhook-signature: v1,$signature"
