//! Why a command stopped, in words and as an exit code.

use std::{error::Error, fmt, process::ExitCode};

use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::terminal::note;
use crate::error::Reason;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    /// The server's error, or a broken connection.
    Call(Status),
    /// A sentence of our own.
    Local(String),
    /// Two copies of a body, or of its start, are not the same.
    Mismatch(String),
    NoMessage,
    Interrupted,
    /// The reader of our output has gone.
    OutputClosed,
}

impl Failure {
    /// Whether the server gave this reason.
    pub fn is(&self, reason: Reason) -> bool {
        self.reason() == Some(reason.name())
    }

    /// Whether the connection failed, as opposed to the server refusing.
    pub fn is_break(&self) -> bool {
        let Self::Call(status) = self else { return false };
        let codes = [Code::Unavailable, Code::Unknown, Code::Internal, Code::Cancelled];
        codes.contains(&status.code()) && self.reason().is_none()
    }

    pub fn is_transient(&self) -> bool {
        use Reason::*;
        let passing = [
            DiskFull,
            TooMany,
            BrokerUnavailable,
            StoreUnavailable,
            OutcomeUnknown,
            ShuttingDown,
            AccessChanged,
        ];
        self.is_break() || passing.into_iter().any(|reason| self.is(reason))
    }

    /// Whether a delivery has been released, or has gone with its consumer or its server.
    pub fn is_stale(&self) -> bool {
        self.is(Reason::StaleAckId) || self.is(Reason::NotFound)
    }

    /// A value from the server's `ErrorInfo`.
    pub fn metadata(&self, key: &str) -> Option<String> {
        let Self::Call(status) = self else { return None };
        status.get_details_error_info()?.metadata.remove(key)
    }

    fn reason(&self) -> Option<String> {
        let Self::Call(status) = self else { return None };
        Some(status.get_details_error_info()?.reason)
    }

    /// Tells the user, and gives the exit code. Signals and closed pipes end quietly, with the
    /// codes that a shell gives them.
    pub fn report(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::Interrupted => 130,
            Self::OutputClosed => 141,
            Self::NoMessage => {
                note(self);
                3
            }
            _ => {
                note(format_args!("error: {self}"));
                1
            }
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(status) => match (self.reason(), status.source()) {
                (Some(reason), _) => write!(f, "{} ({reason})", status.message()),
                (None, Some(cause)) => write!(f, "no connection: {}", root_cause(cause)),
                (None, None) => write!(f, "{} ({:?})", status.message(), status.code()),
            },
            Self::Local(sentence) | Self::Mismatch(sentence) => f.write_str(sentence),
            Self::NoMessage => f.write_str("no message came in time"),
            Self::Interrupted => f.write_str("interrupted"),
            Self::OutputClosed => f.write_str("the output was closed"),
        }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Call(status)
    }
}

impl From<String> for Failure {
    fn from(sentence: String) -> Self {
        Self::Local(sentence)
    }
}

impl From<&str> for Failure {
    fn from(sentence: &str) -> Self {
        Self::Local(sentence.to_owned())
    }
}

/// A response stream ended before its last frame.
pub fn cut_short() -> Failure {
    Status::unavailable("the server ended the call early").into()
}

fn root_cause<'a>(mut error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error
}

pub trait Context<T> {
    /// Turns an error into "cannot `action`: its cause".
    fn context(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Error + 'static> Context<T> for Result<T, E> {
    fn context(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| format!("cannot {action}: {}", root_cause(&error)).into())
    }
}
