//! What keeps other sites' pages out.

use std::path::Path;

use super::*;
use crate::configuration::complaint;

async fn assert_only_its_own_pages_may_call(rig: Rig) {
    rig.create_trigger(trigger("t", &["in"], "s")).await.unwrap();
    let name = json!({"name": "t"});
    for (header, value) in [
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
        ("origin", "http://other.example"),
        ("origin", "null"),
        ("origin", &format!("{}0", rig.url)),
    ] {
        let foreign = rig.call(SUSPEND, &name).header(header, value);
        assert_eq!(failure(foreign).await, "403 PERMISSION_DENIED", "{value}");
    }
    // All that a form, or a script without a preflight, can send.
    assert_eq!(status(rig.post(SUSPEND, &name)).await, 400);
    for simple in ["text/plain; application/json", "application/x-www-form-urlencoded"] {
        assert_eq!(status(rig.post(SUSPEND, &name).header("content-type", simple)).await, 400);
    }
    let url = format!("{}/triggerd.v1.{SUSPEND}", rig.url);
    let preflight = rig.client.request(http::Method::OPTIONS, url);
    let preflight = preflight.header("origin", "http://other.example").send().await.unwrap();
    assert!(!preflight.headers().contains_key("access-control-allow-origin"));
    assert_eq!(rig.trigger_status("t").await.state(), TriggerState::Enabled);

    assert_eq!(status(rig.call(SUSPEND, &name).header("origin", &rig.url)).await, 200);
    assert_eq!(rig.trigger_status("t").await.state(), TriggerState::Suspended);
}

#[tokio::test]
async fn another_site_cannot_call_a_server_without_users() {
    assert_only_its_own_pages_may_call(Rig::new("").await).await;
}

#[tokio::test]
async fn another_site_cannot_borrow_a_browsers_certificate() {
    let client = "{certificates: ['cn:client'], rights: [{allow: [admin, send, receive]}]}";
    let rig = Rig::with_certificate(&format!("users: {{client: {client}}}")).await;
    assert_only_its_own_pages_may_call(rig).await;
}

#[tokio::test]
async fn the_console_answers_to_addresses_and_listed_names_and_the_probes_to_any() {
    let rig = Rig::new("console_hosts: [ops.example]").await;
    let list = || rig.call("TriggerService/ListTriggers", "{}");
    for (expected, hosts) in [
        (200, &["localhost:9000", "127.0.0.1", "[::1]:7421", "192.0.2.7:80", "OPS.example"][..]),
        (403, &["other.example", "localhost.example", "127.0.0.1.example", "a.ops.example"]),
        (403, &["other.example@localhost", ""]),
    ] {
        for &host in hosts {
            for request in [rig.get("/console/"), list()] {
                assert_eq!(status(request.header("host", host)).await, expected, "{host}");
            }
            for probe in ["/healthz", "/readyz", "/metrics"] {
                assert_eq!(status(rig.get(probe).header("host", host)).await, 200, "{host}");
            }
        }
    }
    let refused = answer(list().header("host", "other.example")).await.1;
    assert!(refused["error"]["message"].as_str().unwrap().contains("console_hosts"));
}

#[tokio::test]
async fn a_host_with_a_port_a_scheme_or_a_wildcard_stops_the_start() {
    let server = Server::unstarted("");
    for wrong in ["ops.example:443", "https://ops.example", "*.example"] {
        let said = complaint(&server, &format!("console_hosts: ['{wrong}']"));
        assert!(said.contains("host name alone"), "{said}");
    }
}

#[tokio::test]
async fn every_file_is_served_confined_and_the_root_leads_there() {
    let rig = Rig::new("").await;
    assert_eq!(rig.get("/").send().await.unwrap().headers()["location"], "console/");
    let pages = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/console/pages");
    for folder in ["", "views/"] {
        for file in fs::read_dir(pages.join(folder)).unwrap().map(Result::unwrap) {
            let name = file.file_name().into_string().unwrap();
            if name == "views" || name.ends_with(".d.ts") {
                continue;
            }
            let path = format!("/console/{folder}{}", name.trim_end_matches("index.html"));
            let response = rig.get(&path).send().await.unwrap();
            assert_eq!(response.status(), 200, "{name}");
            let policy = response.headers()["content-security-policy"].to_str().unwrap();
            assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
            assert!(policy.contains("frame-ancestors 'none'"));
        }
    }
}

#[tokio::test]
async fn the_probes_listener_has_no_console() {
    let probes = free_address();
    let rig = Rig::new(&format!("probes_listen: {probes}")).await;
    let rig = Rig { url: format!("http://{probes}"), ..rig };
    assert_eq!(status(rig.get("/healthz")).await, 200);
    for request in
        [rig.get("/"), rig.get("/console/"), rig.call("TriggerService/ListTriggers", "{}")]
    {
        assert_eq!(status(request).await, 404);
    }
}
