cat > backup.sh <<'END'
#!/bin/bash
count=0
mkdir -p $2
find $1 -name *.conf | while read file; do
    cp $file $2/
    count=$((count + 1))
done
echo $count
END
chmod +x backup.sh
