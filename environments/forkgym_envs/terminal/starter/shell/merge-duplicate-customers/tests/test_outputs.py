import sqlite3

import pytest


def query(sql):
    return sqlite3.connect("/app/shop.db").execute(sql).fetchall()


def test_customers():
    expected = [(i, f"Customer {i}", f"user{i - 1}@example.com") for i in range(1, 26)]
    assert query("SELECT id, name, email FROM customers ORDER BY id") == expected


def test_orders():
    expected = [(i, i * 7 % 60 % 25 + 1, i * 125) for i in range(1, 201)]
    assert query("SELECT id, customer_id, cents FROM orders ORDER BY id") == expected


def test_no_new_duplicates():
    with pytest.raises(sqlite3.IntegrityError):
        query("INSERT INTO customers (name, email) VALUES ('Again', 'user3@example.com')")
