#!/bin/bash
set -eu
cat > /app/book/Makefile <<'END'
PARTS = $(patsubst chapters/%.md,build/%.txt,$(sort $(wildcard chapters/*.md)))

book.txt: $(PARTS)
	cat $^ > $@

build/%.txt: chapters/%.md
	mkdir -p build
	tr a-z A-Z < $< > $@

.PHONY: clean
clean:
	rm -rf build book.txt
END
