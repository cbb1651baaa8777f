#!/bin/bash
set -eu
gunzip < /app/parcel | base32 -d | xz -d | tar -xO | base64 -d | gunzip > /app/message.txt
