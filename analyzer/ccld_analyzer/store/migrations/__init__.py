"""Alembic migrations. The analyzer runs them when it opens a database."""
