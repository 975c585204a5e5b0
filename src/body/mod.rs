//! Large bodies.

use async_trait::async_trait;

use crate::error::Result;

/// A place where manifests are kept. A body is deleted once no holder needs it.
#[async_trait]
pub trait BodyHolder: Send + Sync + 'static {
    /// Whether a manifest of this body is kept here, or may be.
    async fn needs_body(&self, body: &str) -> Result<bool>;
}
