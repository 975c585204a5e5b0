//! Why a command stopped, in words and as an exit code.

use std::{error::Error, fmt, process::ExitCode};

use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::terminal::note;
use crate::error::Reason;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub const EXIT_CODES: &str = "\
Exit codes:
  0    Done
  1    Failed for another reason, such as a file that cannot be read
  2    Wrong flags
  3    No message or reply came in time, or the sample did not match
  4    Not found
  5    Refused: invalid, in the wrong state, or over a limit
  6    Denied: no credential, or no right
  7    The server, its broker or its store cannot be reached
  8    There are differences
  9    There are problems
  130  Interrupted
  141  Standard output was closed";

#[derive(Debug)]
pub enum Failure {
    /// The server's error, or a broken connection.
    Call(Status),
    /// A sentence of our own.
    Local(String),
    /// Two copies of a body, or of its start, are not the same.
    Mismatch(String),
    /// The flags do not go together.
    Usage(String),
    /// A file or an expression is wrong.
    Invalid(String),
    NotFound(String),
    Unreachable(String),
    /// Another failure in other words, with the same exit code.
    Reworded(String, Box<Failure>),
    NoMessage,
    /// This and the next two are answers, which the output has given already.
    NoMatch,
    Differences,
    Problems,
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

    pub fn reworded(self, sentence: String) -> Self {
        Self::Reworded(sentence, Box::new(self))
    }

    /// Says where the fault is.
    pub fn within(self, place: &str) -> Self {
        let sentence = format!("{place}: {self}");
        self.reworded(sentence)
    }

    /// Tells the user, and gives the exit code. Signals and closed pipes end quietly.
    pub fn report(&self) -> ExitCode {
        match self {
            Self::Interrupted | Self::OutputClosed => {}
            Self::NoMatch | Self::Differences | Self::Problems => {}
            Self::NoMessage => note(self),
            _ => note(format_args!("error: {self}")),
        }
        ExitCode::from(self.exit_code())
    }

    /// As [`EXIT_CODES`] lists them.
    fn exit_code(&self) -> u8 {
        match self {
            Self::Call(_) if self.is_break() => 7,
            Self::Call(_) if self.is(Reason::ReplyTimeout) => 3,
            Self::Call(status) => match status.code() {
                Code::NotFound => 4,
                Code::InvalidArgument
                | Code::AlreadyExists
                | Code::FailedPrecondition
                | Code::Aborted
                | Code::OutOfRange
                | Code::ResourceExhausted => 5,
                Code::Unauthenticated | Code::PermissionDenied => 6,
                Code::Unavailable => 7,
                _ => 1,
            },
            Self::Local(_) | Self::Mismatch(_) => 1,
            Self::Usage(_) => 2,
            Self::NoMessage | Self::NoMatch => 3,
            Self::NotFound(_) => 4,
            Self::Invalid(_) => 5,
            Self::Unreachable(_) => 7,
            Self::Differences => 8,
            Self::Problems => 9,
            Self::Reworded(_, failure) => failure.exit_code(),
            Self::Interrupted => 130,
            Self::OutputClosed => 141,
        }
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
            Self::Local(sentence)
            | Self::Mismatch(sentence)
            | Self::Usage(sentence)
            | Self::Invalid(sentence)
            | Self::NotFound(sentence)
            | Self::Unreachable(sentence)
            | Self::Reworded(sentence, _) => f.write_str(sentence),
            Self::NoMessage => f.write_str("no message came in time"),
            Self::NoMatch => f.write_str("no match"),
            Self::Differences => f.write_str("there are differences"),
            Self::Problems => f.write_str("there are problems"),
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

impl From<crate::error::Error> for Failure {
    fn from(error: crate::error::Error) -> Self {
        Self::Invalid(format!("{error} ({})", error.reason().name()))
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
