cat > sample.csv <<'END'
name,zip,stock,note
"Bolt, M4",02139,120,
Washer,10115,-3,"said ""soon"""
END
