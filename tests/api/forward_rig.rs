//! A server whose default connection stores and forwards.

use std::ops::{Deref, DerefMut};

use tonic::{Status, transport::Channel};
use triggerd::proto::{agent_service_client::AgentServiceClient, *};

use crate::{harness::*, trigger_rig::mask};

pub struct Edge(pub Server);

/// The file for a connection with `url` and these forward settings. It retries quickly.
pub fn config(url: &str, settings: &str) -> String {
    let forward = format!("{{retry_delay_base: 20ms, {settings}}}");
    format!("connections: {{default: {{url: '{url}', forward: {forward}}}}}")
}

/// A far side that refuses messages over 1000 bytes.
pub async fn picky_central() -> Server {
    let forwarded = "{url: 'embedded://', forward: {maximum_message_size: 1000}}";
    Server::with_config(&format!("connections: {{default: {forwarded}}}")).await
}

impl Server {
    pub fn agents(&self) -> AgentServiceClient<Channel> {
        AgentServiceClient::new(self.channel())
    }

    pub async fn agent(&self) -> Agent {
        self.agents().get_agent(GetAgentRequest::default()).await.unwrap().into_inner()
    }

    pub async fn pause(&self, activity: AgentActivity) {
        let request = PauseAgentRequest { activity: activity.into(), ..Default::default() };
        self.agents().pause_agent(request).await.unwrap();
    }

    pub async fn unpause(&self, activity: AgentActivity) {
        let request = ResumeAgentRequest { activity: activity.into(), ..Default::default() };
        self.agents().resume_agent(request).await.unwrap();
    }

    /// Changes the settings that `paths` name, or else those that are given.
    pub async fn tune(&self, settings: AgentSettings, paths: &[&str]) -> Result<Agent, Status> {
        let agent = Some(Agent { settings: Some(settings), ..Default::default() });
        let request = UpdateAgentRequest { agent, update_mask: mask(paths), validate_only: false };
        Ok(self.agents().update_agent(request).await?.into_inner())
    }
}

impl Edge {
    pub async fn to(address: &str, settings: &str) -> Self {
        Self(Server::with_config(&config(&format!("triggerd://{address}"), settings)).await)
    }

    /// With its far side, and forwarding paused.
    pub async fn paused(settings: &str) -> (Self, Server) {
        let central = Server::start().await;
        let edge = Self::to(&central.address, settings).await;
        edge.pause(AgentActivity::Forwarding).await;
        (edge, central)
    }

    pub async fn try_send(&self, destination: &str, messages: Vec<Message>) -> Result<(), Status> {
        let request =
            SendRequest { destination: destination.into(), messages, ..Default::default() };
        self.producer().send(request).await.map(drop)
    }

    pub async fn until(&self, holds: impl Fn(&AgentStatus) -> bool) -> AgentStatus {
        eventually(async || self.agent().await.status.filter(&holds)).await
    }

    /// Resumes forwarding, and waits until nothing is left.
    pub async fn flush(&self) -> AgentStatus {
        self.unpause(AgentActivity::Forwarding).await;
        self.until(|status| (status.depth, status.bytes) == (0, 0)).await
    }

    /// What waits in the error queue.
    pub async fn errors(&self) -> Vec<Delivery> {
        let status = self.agent().await.status.unwrap();
        let (connection, destination) = (status.error_connection, status.error_queue);
        let request = BrowseDestinationRequest { connection, destination, ..Default::default() };
        self.destinations().browse_destination(request).await.unwrap().into_inner().messages
    }
}

impl Deref for Edge {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

impl DerefMut for Edge {
    fn deref_mut(&mut self) -> &mut Server {
        &mut self.0
    }
}
