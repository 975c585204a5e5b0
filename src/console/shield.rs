//! Keeping other web sites out.
//!
//! A browser reaches loopback, and shows client certificates, for any page that asks. So none of
//! this depends on whether the server has users.

use std::{net::IpAddr, str::FromStr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderName, header::*, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};

use super::failure::Failure;
use crate::error::{Error, Reason, Result, quote};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// A DNS name under which the console may be opened, on any port.
#[derive(Clone)]
pub struct HostName(String);

impl FromStr for HostName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let advice = "give a host name alone, such as triggerd.example.org, with no port or *";
        (!text.is_empty() && text.chars().all(allowed))
            .then(|| Self(text.to_owned()))
            .ok_or_else(|| Reason::InvalidArgument.because(advice))
    }
}

/// Against DNS rebinding: whoever owns a name can point it at this server, and their pages then
/// have its origin. Nobody can do that with an IP address or with `localhost`.
pub async fn check_host(
    State(hosts): State<Arc<Vec<HostName>>>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let host = text(request.headers(), "host").unwrap_or_default();
    if !is_own(&host, &hosts) {
        let advice = "use an IP address or localhost, or add the name to console_hosts";
        let message = format!("the console is not served as {}; {advice}", quote(&host));
        return Err(Reason::PermissionDenied.because(message).into());
    }
    Ok(next.run(request).await)
}

/// Against cross-site requests. Even a browser that tells nothing of a request's origin sends JSON
/// across sites only after asking for permission, which is never given.
pub async fn check_site(request: Request, next: Next) -> Result<Response, Failure> {
    if !is_same_origin(request.headers()) {
        let message = "the call comes from another site's page; only the console's own may call";
        return Err(Reason::PermissionDenied.because(message).into());
    }
    let content_type = text(request.headers(), "content-type").unwrap_or_default();
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    if !media_type.eq_ignore_ascii_case("application/json") {
        let message = "POST the request with content-type: application/json";
        return Err(Reason::InvalidArgument.because(message).into());
    }
    Ok(next.run(request).await)
}

/// Tells the browser to load nothing from elsewhere, and to let no other site frame or embed this.
pub async fn confine(response: Response) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_FRAME_OPTIONS, "DENY"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, response).into_response()
}

fn is_own(host: &str, hosts: &[HostName]) -> bool {
    let authority = host.parse::<Authority>().ok().filter(|_| !host.contains('@'));
    authority.as_ref().map(Authority::host).is_some_and(|name| {
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name.eq_ignore_ascii_case("localhost")
            || hosts.iter().any(|host| name.eq_ignore_ascii_case(&host.0))
    })
}

/// Browsers send `Sec-Fetch-Site` only over TLS and to loopback, and other clients send neither.
fn is_same_origin(headers: &HeaderMap) -> bool {
    match (text(headers, "sec-fetch-site"), text(headers, "origin"), text(headers, "host")) {
        (Some(site), ..) => site == "same-origin",
        (None, Some(origin), Some(host)) => {
            origin.split_once("://").is_some_and(|(_, from)| from.eq_ignore_ascii_case(&host))
        }
        (None, origin, _) => origin.is_none(),
    }
}

fn text(headers: &HeaderMap, name: &str) -> Option<String> {
    headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}
