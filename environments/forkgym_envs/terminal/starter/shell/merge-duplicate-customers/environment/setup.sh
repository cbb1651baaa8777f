sqlite3 shop.db <<'END'
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, email TEXT);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers, cents INTEGER);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 60)
INSERT INTO customers SELECT i, 'Customer ' || i,
    printf(CASE i % 3 WHEN 0 THEN 'user%d@example.com' WHEN 1 THEN ' User%d@Example.com'
           ELSE 'USER%d@EXAMPLE.COM  ' END, (i - 1) % 25) FROM n;
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200)
INSERT INTO orders SELECT i, i * 7 % 60 + 1, i * 125 FROM n;
END
