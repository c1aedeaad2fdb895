# Django, whose admin site is the real application that the sign-in tests use.
export FUMEHOOD_TEST_DJANGO=$PWD/.venv/django
[ -d "$FUMEHOOD_TEST_DJANGO/django-5.2.20.dist-info" ] ||
    .venv/bin/uv pip install --quiet --python .venv --target "$FUMEHOOD_TEST_DJANGO" --compile-bytecode \
        django==5.2.20 asgiref==3.14.0 sqlparse==0.6.1
