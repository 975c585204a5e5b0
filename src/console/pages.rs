//! The console's files, which are part of the binary.

use axum::{Router, http::header::CONTENT_TYPE, response::Redirect, routing::get};

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("pages/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "actions.js",
    "agents.js",
    "api.js",
    "body.js",
    "chart.js",
    "dom.js",
    "findings.js",
    "format.js",
    "frame.js",
    "icon.svg",
    "index.html",
    "layout.css",
    "letters.js",
    "main.js",
    "message.js",
    "rates.js",
    "receivers.js",
    "route.js",
    "table.js",
    "token.js",
    "triggers.js",
    "views/browse.js",
    "views/connections.js",
    "views/consumers.js",
    "views/dead-letters.js",
    "views/forwarding.js",
    "views/joins.js",
    "views/letter.js",
    "views/letters.js",
    "views/overview.js",
    "views/queues.js",
    "views/receivers.js",
    "views/trigger.js",
    "views/triggers.js",
    "widgets.css",
    "widgets.js",
];

pub fn router() -> Router {
    // Relative, like every address in the pages, so that a proxy may add a prefix.
    let lead_in = || get(async || Redirect::temporary("console/"));
    let mut router = Router::new().route("/", lead_in()).route("/console", lead_in());
    for &(name, text) in FILES {
        let path = format!("/console/{}", name.trim_end_matches("index.html"));
        let file = ([(CONTENT_TYPE, media_type(name))], text);
        router = router.route(&path, get(move || std::future::ready(file.clone())));
    }
    router
}

fn media_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}
