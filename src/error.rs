//! The one error type. It knows nothing of gRPC: `api` maps a [`Reason`] to a code.

use std::{fmt, io};

use futures_util::future::BoxFuture;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The answer to a write that is already under way. Dropping it does not stop the write.
pub type Confirmation = BoxFuture<'static, Result<()>>;

/// Why an operation failed. Clients see its [name](Reason::name) in `ErrorInfo`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    InvalidArgument,
    InvalidSelector,
    InvalidFilter,
    /// The input is past a stated limit on size, nesting or count.
    LimitExceeded,
    NotFound,
    AlreadyExists,
    /// The connection's broker or configuration cannot honour the setting.
    Unsupported,
    /// The operation does not apply in the present state.
    WrongState,
    StaleAckId,
    BacklogWouldBeLost,
    /// The configuration file declares it, so it changes only there.
    Declared,
    EtagMismatch,
    /// The caller has shown no credential of a user.
    Unauthenticated,
    PermissionDenied,
    /// An open call's credential was withdrawn, or its user's rights changed.
    AccessChanged,
    WrongOffset,
    ChecksumMismatch,
    /// An upload's call ended before Finish.
    UploadIncomplete,
    /// A newer call took over the upload or stream.
    Superseded,
    /// A live upload was abandoned or failed its checksum.
    UploadAborted,
    ReadTimeout,
    ReplyTimeout,
    /// A body is missing or corrupt in its own store.
    BodyLost,
    DiskFull,
    /// The server holds as many of something as it allows.
    TooMany,
    /// An agent holds as much as its quota allows.
    OverQuota,
    /// An agent would not take this much even if it were empty.
    MessageTooLarge,
    /// An operator has paused what the call needs.
    Paused,
    /// A one-shot source has delivered all that it had, and all of it is acknowledged.
    Finished,
    BrokerUnavailable,
    /// The body store or state store is unreachable, or is not the manifest's.
    StoreUnavailable,
    /// The write may or may not have taken effect.
    OutcomeUnknown,
    ShuttingDown,
    Internal,
}

impl Reason {
    /// The variant's name in upper snake case, such as `READ_TIMEOUT`.
    pub fn name(self) -> String {
        let mut name = String::new();
        for letter in format!("{self:?}").chars() {
            if letter.is_ascii_uppercase() && !name.is_empty() {
                name.push('_');
            }
            name.push(letter.to_ascii_uppercase());
        }
        name
    }

    /// Whether the same operation may succeed later with no change.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::DiskFull
                | Self::TooMany
                | Self::OverQuota
                | Self::Paused
                | Self::BrokerUnavailable
                | Self::StoreUnavailable
                | Self::OutcomeUnknown
                | Self::ShuttingDown
        )
    }

    /// Whether a failed send is the fault of a message, so that trying again cannot help.
    pub fn is_refusal(self) -> bool {
        matches!(
            self,
            Self::InvalidArgument
                | Self::LimitExceeded
                | Self::MessageTooLarge
                | Self::Unsupported
                | Self::NotFound
                | Self::PermissionDenied
        )
    }

    /// An error whose `message` names the cause and says what to do.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error(Box::new(Details {
            reason: self,
            message: message.into(),
            field: None,
            metadata: Vec::new(),
            items: Vec::new(),
        }))
    }
}

#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    reason: Reason,
    message: String,
    field: Option<String>,
    metadata: Vec<(&'static str, String)>,
    items: Vec<Result<(), Reason>>,
}

impl Error {
    /// A wrong value in a request's `field`.
    pub fn invalid(field: &str, message: impl Into<String>) -> Self {
        Reason::InvalidArgument.because(message).at(field)
    }

    /// A failed file operation: [`Reason::DiskFull`] when that is the cause, else `otherwise`.
    pub fn io(otherwise: Reason, action: impl fmt::Display, cause: &io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Reason::DiskFull.because(
                format!("cannot {action}: the disk is full; free space or consume messages"),
            ),
            _ => otherwise.because(format!("cannot {action}: {cause}")),
        }
    }

    pub fn shutting_down() -> Self {
        Reason::ShuttingDown.because("the server is shutting down; try again when it is back")
    }

    /// The result of a batch: OK if every item is, else the first failure with each item's result.
    pub fn batch(items: Vec<Result<()>>) -> Result<()> {
        let Some(first) = items.iter().find_map(|item| item.as_ref().err()) else {
            return Ok(());
        };
        let mut error = first.clone();
        error.0.items =
            items.into_iter().map(|item| item.map_err(|failure| failure.reason())).collect();
        Err(error)
    }

    /// The result of each of a batch's `count` items.
    pub fn each(result: Result<()>, count: usize) -> Vec<Result<()>> {
        let Err(mut error) = result else { return vec![Ok(()); count] };
        error = error.for_all(count);
        let items = std::mem::take(&mut error.0.items).into_iter();
        items.map(|item| item.map_err(|reason| reason.because(&error.0.message))).collect()
    }

    /// Gives all `count` items of a batch this error's reason, unless they have their own results.
    pub fn for_all(mut self, count: usize) -> Self {
        if self.0.items.is_empty() {
            self.0.items = vec![Err(self.0.reason); count];
        }
        self
    }

    /// Makes a refusal of a destination that the broker cannot make or will not write to, so that
    /// it holds up no other.
    pub fn lasting(self) -> Self {
        match self.reason() {
            Reason::WrongState | Reason::AlreadyExists => {
                Reason::Unsupported.because(self.to_string())
            }
            _ => self,
        }
    }

    /// Names the field at fault, or the field that contains it.
    pub fn at(mut self, field: impl fmt::Display) -> Self {
        self.0.field = Some(match self.0.field.take() {
            Some(inner) => format!("{field}.{inner}"),
            None => field.to_string(),
        });
        self
    }

    /// Adds a value that a program can act on, such as the right offset.
    pub fn with(mut self, key: &'static str, value: impl ToString) -> Self {
        self.0.metadata.push((key, value.to_string()));
        self
    }

    pub fn reason(&self) -> Reason {
        self.0.reason
    }

    pub fn field(&self) -> Option<&str> {
        self.0.field.as_deref()
    }

    pub fn metadata(&self) -> &[(&'static str, String)] {
        &self.0.metadata
    }

    /// Each item's result, if this is the error of a batch.
    pub fn items(&self) -> &[Result<(), Reason>] {
        &self.0.items
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(field) = &self.0.field {
            write!(f, "{field}: ")?;
        }
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// The start of `text`, at most `limit` bytes long.
pub fn clip(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

/// A user's text, escaped and shortened to stand in an error or a log.
pub fn quote(text: &str) -> String {
    let start = clip(text, 200);
    let ellipsis = if start.len() < text.len() { "…" } else { "" };
    format!("{start:?}{ellipsis}")
}

/// What the status and the log show of a service's error. The rest may quote the message.
pub fn headline(error: &str) -> &str {
    error.lines().next().unwrap_or_default()
}
