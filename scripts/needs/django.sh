# Django, whose admin site is the real application that the sign-in tests use.
export FUMEHOOD_TEST_DJANGO=$PWD/.venv/django
[ -d "$FUMEHOOD_TEST_DJANGO/django-6.1.4.dist-info" ] ||
    .venv/bin/uv pip install --quiet --python .venv --target "$FUMEHOOD_TEST_DJANGO" --compile-bytecode \
        django==6.1.4 asgiref==3.14.1 sqlparse==0.6.1
