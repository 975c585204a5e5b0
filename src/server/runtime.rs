//! The threads that the server runs on.

use std::io;

use tokio::runtime::Runtime;

pub fn runtime() -> io::Result<Runtime> {
    Runtime::new()
}
