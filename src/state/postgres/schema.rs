//! The tables, and bringing them up to date.

use super::sql::pipeline;
use crate::{
    error::{Reason, Result},
    postgres::{Database, identifier},
};

/// Each takes the schema to the next version. One that has been released never changes.
const MIGRATIONS: &[&str] = &[include_str!("v1.sql")];
pub const VERSION: i32 = MIGRATIONS.len() as i32;

/// Creates or upgrades the schema in one transaction. Replicas that start together take turns.
pub async fn migrate(database: &Database, schema: &str) -> Result<()> {
    const LOCK: &str = "SELECT pg_advisory_xact_lock(7420, hashtext($1))";
    const EXISTING: &str = "
        SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1),
               EXISTS (SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'schema_version')";
    const VERSIONS: &str = "
        CREATE TABLE schema_version (version integer NOT NULL);
        INSERT INTO schema_version VALUES (0)";
    let found = database.run("prepare the state's schema", |session| async move {
        let steps = [("BEGIN", vec![]), (LOCK, vec![&schema as _]), (EXISTING, vec![&schema as _])];
        let existing = pipeline(&session, &steps).await?.remove(2).remove(0);
        // Even IF NOT EXISTS would need the right to create schemas.
        if !existing.try_get::<_, bool>(0)? {
            session.batch_execute(&format!("CREATE SCHEMA {}", identifier(schema))).await?;
        }
        if !existing.try_get::<_, bool>(1)? {
            session.batch_execute(VERSIONS).await?;
        }
        let found: i32 =
            session.query_one_scalar("SELECT version FROM schema_version", &[]).await?;
        for (version, migration) in (1..).zip(MIGRATIONS).filter(|(version, _)| *version > found) {
            session.batch_execute(migration).await?;
            session.execute("UPDATE schema_version SET version = $1", &[&version]).await?;
        }
        session.batch_execute("COMMIT").await.map(|()| found)
    });
    check_version(found.await?)
}

pub fn check_version(found: i32) -> Result<()> {
    if found <= VERSION {
        return Ok(());
    }
    Err(Reason::Unsupported.because(format!(
        "the state in PostgreSQL has version {found}, and this triggerd knows only {VERSION}; \
         run a newer one"
    )))
}
