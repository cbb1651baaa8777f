echo "The key is $(echo parcel | sha256sum | cut -c 1-16)." > note
gzip -n < note | base64 > inner
tar --mtime=2024-03-01 -cf - inner | xz | base32 | gzip -n > parcel
rm note inner
