#!/bin/bash
set -eu
cat > /app/backup.sh <<'END'
#!/bin/bash
[ -d "$1" ] || exit 2
count=0
while IFS= read -r -d '' file; do
    mkdir -p "$2/$(dirname "$file")"
    cp "$1/$file" "$2/$file"
    count=$((count + 1))
done < <(cd "$1" && find . -type f -name '*.conf' -print0)
echo "$count"
END
