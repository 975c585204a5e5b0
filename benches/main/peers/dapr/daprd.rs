//! A standalone `daprd` on loopback, with neither placement nor scheduler.

use std::{fs, net::TcpListener, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::transport::Channel;
use triggerd::transport::Address;

use super::Run;
use crate::process::{Process, command};

const FLAGS: [&str; 7] = [
    "--app-id=bench",
    "--dapr-listen-addresses=127.0.0.1",
    "--dapr-internal-grpc-listen-address=127.0.0.1",
    "--metrics-listen-address=127.0.0.1",
    "--app-channel-address=127.0.0.1",
    "--enable-metrics=false",
    "--enable-api-logging=false",
];

pub struct Daprd {
    pub process: Process,
    grpc_port: u16,
    /// Last, so that it outlives the process.
    _dir: TempDir,
}

pub fn version(program: &Path) -> Result<String> {
    let output = command(program).arg("--version").output().context("cannot run setpriv")?;
    let error = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "cannot run {}: {}", program.display(), error.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub fn component_name(index: u64) -> String {
    format!("broker-{index}")
}

impl Run<'_> {
    /// Each of the `components` has its own connection to the broker.
    pub fn start(&self, components: u64, flags: &[&str]) -> Result<Daprd> {
        let dir = self.options.private_dir()?;
        let (config, resources) = (dir.path().join("config.yaml"), dir.path().join("resources"));
        fs::write(&config, resource("Configuration", "bench", configuration()))?;
        fs::create_dir(&resources)?;
        let (kind, settings) =
            self.backlog.component(self.broker, &self.queue, self.settings.receiver);
        let settings = settings.iter().map(|(name, value)| json!({"name": name, "value": value}));
        let spec = json!({"type": kind, "version": "v1", "metadata": Value::from_iter(settings)});
        for name in (0..components).map(component_name) {
            let component = resource("Component", &name, spec.clone());
            fs::write(resources.join(name + ".yaml"), component)?;
        }

        let mut command = command(self.program);
        command.env_clear().env("DAPR_HOST_IP", "127.0.0.1");
        // By default it would call any socket in a directory that all users share.
        command.env("DAPR_COMPONENTS_SOCKETS_FOLDER", dir.path().join("none"));
        command.env("GOGC", self.settings.gogc.to_string());
        command.args(FLAGS).arg("--config").arg(config).arg("--resources-path").arg(resources);
        let (grpc_port, http_port) = free_ports()?;
        command.arg(format!("--dapr-grpc-port={grpc_port}"));
        command.arg(format!("--dapr-http-port={http_port}"));
        command.args(flags);
        let process = Process::spawn(&mut command, dir.path().join("log"))?;
        Ok(Daprd { process, grpc_port, _dir: dir })
    }
}

impl Daprd {
    /// With the tuning that triggerd's clients have.
    pub async fn connect(&mut self) -> Result<Channel> {
        self.process.logged("(dapr initialized)").await?;
        let address: Address = format!("127.0.0.1:{}", self.grpc_port).parse()?;
        Ok(address.endpoint()?.connect().await?)
    }
}

/// Dapr refuses port 0.
fn free_ports() -> Result<(u16, u16)> {
    let (first, second) = (TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?);
    Ok((first.local_addr()?.port(), second.local_addr()?.port()))
}

fn configuration() -> Value {
    json!({
        "metrics": {"enabled": false},
        "tracing": {"samplingRate": "0"},
        "features": [{"name": "HotReload", "enabled": false}],
        // The default multicasts.
        "nameResolution": {
            "component": "nameformat",
            "configuration": {"format": "{appid}.localhost"},
        },
    })
}

/// JSON is YAML too.
fn resource(kind: &str, name: &str, spec: Value) -> String {
    let metadata = json!({"name": name});
    json!({"apiVersion": "dapr.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec})
        .to_string()
}
