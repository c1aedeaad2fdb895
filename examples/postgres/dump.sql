CREATE TABLE products (name text PRIMARY KEY, stock integer NOT NULL);

COPY products (name, stock) FROM stdin;
Beaker	12
Burette	3
\.
