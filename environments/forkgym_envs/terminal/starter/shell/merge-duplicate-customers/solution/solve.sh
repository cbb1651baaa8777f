#!/bin/bash
set -eu
sqlite3 /app/shop.db <<'END'
UPDATE customers SET email = lower(trim(email));
UPDATE orders SET customer_id = (
    SELECT min(b.id) FROM customers a JOIN customers b USING (email) WHERE a.id = customer_id);
DELETE FROM customers WHERE id NOT IN (SELECT min(id) FROM customers GROUP BY email);
CREATE UNIQUE INDEX one_customer_per_email ON customers (email);
END
