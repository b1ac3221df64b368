"""Alembic runs this file; `Database` hands it an open transaction."""

from alembic import context

if __name__ == "env_py":
    context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
    context.run_migrations()
