//! Store-and-forward.

use anyhow::{Result, ensure};
use triggerd::proto::{
    AgentActivity, GetAgentRequest, PauseAgentRequest, ResumeAgentRequest,
    agent_service_client::AgentServiceClient,
};

use super::Server;
use crate::{
    Options,
    measure::{Amount, Sample, measure},
    process::until,
};

impl Server {
    /// With a default connection that stores what is sent to `url`, and does not forward yet.
    pub async fn storing(options: &Options, url: &str) -> Result<Self> {
        let server = Self::configured(options, &format!("{{url: '{url}', forward: {{}}}}")).await?;
        let activity = AgentActivity::Forwarding.into();
        let request = PauseAgentRequest { activity, ..Default::default() };
        AgentServiceClient::new(server.channel.clone()).pause_agent(request).await?;
        Ok(server)
    }

    /// Forwards the backlog, which has `count` messages.
    pub async fn measure_drain(&self, count: u64) -> Result<Sample> {
        let mut agents = AgentServiceClient::new(self.channel.clone());
        measure(&self.process, Amount::Messages(count), async {
            let activity = AgentActivity::Forwarding.into();
            agents.resume_agent(ResumeAgentRequest { activity, ..Default::default() }).await?;
            until(async || {
                let agent = agents.get_agent(GetAgentRequest::default()).await?.into_inner();
                let status = agent.status.unwrap_or_default();
                ensure!(status.last_error.is_empty(), "{}", status.last_error);
                tokio::time::sleep(std::time::Duration::from_millis(8)).await;
                Ok((status.forwarded == count).then(Vec::new))
            })
            .await
        })
        .await
    }
}
