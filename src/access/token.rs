use std::{fs, path::PathBuf, str::FromStr};

use http::HeaderValue;
use sha2::{Digest as _, Sha256};
use subtle::ConstantTimeEq;

use crate::error::{Error, Reason, Result};

const LEAST_LENGTH: usize = 16;
const SCHEME: &str = "Bearer ";

/// A bearer token, as the value of an `authorization` header. Not `Debug`, since it is a secret.
#[derive(Clone, PartialEq)]
pub struct Token(HeaderValue);

#[derive(Clone, PartialEq)]
pub enum TokenSource {
    Given(Token),
    /// It has one token a line.
    File(PathBuf),
}

/// Stands for a token, at one length for all.
#[derive(Clone, Copy)]
pub(super) struct Digest([u128; 2]);

impl Token {
    pub fn header(&self) -> &HeaderValue {
        &self.0
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let usable = text.len() >= LEAST_LENGTH && text.bytes().all(|b| b.is_ascii_graphic());
        let header = HeaderValue::from_str(&[SCHEME, text].concat()).ok().filter(|_| usable);
        let mut header = header.ok_or_else(|| {
            Reason::InvalidArgument.because(format!(
                "a token is at least {LEAST_LENGTH} ASCII characters without spaces; make one \
                 with `openssl rand -hex 32`"
            ))
        })?;
        header.set_sensitive(true);
        Ok(Self(header))
    }
}

impl TokenSource {
    /// The tokens as they are now.
    pub fn read(&self) -> Result<Vec<Token>> {
        let path = match self {
            Self::Given(token) => return Ok(vec![token.clone()]),
            Self::File(path) => path,
        };
        let unusable = |cause: &dyn std::fmt::Display| {
            Reason::InvalidArgument.because(format!("cannot use {}: {cause}", path.display()))
        };
        let text = fs::read_to_string(path).map_err(|cause| unusable(&cause))?;
        let lines = text.trim_start_matches('\u{feff}').lines();
        let tokens = lines.filter(|line| !line.trim().is_empty()).map(Token::from_str);
        tokens.collect::<Result<_>>().map_err(|cause| unusable(&cause))
    }

    /// The one that a client shows.
    pub fn first(&self) -> Result<Token> {
        let empty = || Reason::InvalidArgument.because("the token file is empty");
        self.read()?.into_iter().next().ok_or_else(empty)
    }
}

impl Digest {
    /// `None` unless the header has a bearer token.
    pub fn of(authorization: &HeaderValue) -> Option<Self> {
        let (scheme, token) = authorization.as_bytes().split_at_checked(SCHEME.len())?;
        let hash = Sha256::digest(token.trim_ascii());
        let half = |bytes: &[u8]| bytes.try_into().ok().map(u128::from_le_bytes);
        let digest = Self([half(&hash[..16])?, half(&hash[16..])?]);
        scheme.eq_ignore_ascii_case(SCHEME.as_bytes()).then_some(digest)
    }
}

impl PartialEq for Digest {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}
