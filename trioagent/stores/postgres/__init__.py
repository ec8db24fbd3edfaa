"""Sessions and memory in PostgreSQL. psycopg is imported only when a store is made."""
