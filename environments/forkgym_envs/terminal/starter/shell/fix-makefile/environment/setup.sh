mkdir -p book/chapters && cd book
echo "It was raining." > chapters/01-start.md
echo "It stopped." > chapters/02-end.md
cat > Makefile <<'END'
PARTS = build/01-start.txt

book.txt:
    cat $(PARTS) > $@

build/%.txt: chapters/%.md
	tr a-z A-Z < $@ > $<

clean:
	rm build
END
