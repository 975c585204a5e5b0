use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, future::try_join_all};
use tonic::{Request, Response, Streaming};

use super::{Api, Reply, Responses, first_and_rest, mask, required};
use crate::{
    error::{Error, Result},
    forward,
    proto::{
        agent_service_server::AgentService, forward_request::Frame,
        forward_service_server::ForwardService, *,
    },
};

impl Api {
    fn agent(&self, name: &str) -> Result<&Arc<forward::Agent>> {
        Ok(self.agents.of(self.context.connections.get(name)?))
    }
}

#[tonic::async_trait]
impl AgentService for Api {
    async fn list_agents(&self, _: Request<ListAgentsRequest>) -> Reply<ListAgentsResponse> {
        let described: Vec<_> = self.agents.iter().map(|agent| agent.describe()).collect();
        Ok(Response::new(ListAgentsResponse { agents: try_join_all(described).await? }))
    }

    async fn get_agent(&self, request: Request<GetAgentRequest>) -> Reply<Agent> {
        Ok(Response::new(self.agent(&request.into_inner().name)?.describe().await?))
    }

    async fn update_agent(&self, request: Request<UpdateAgentRequest>) -> Reply<Agent> {
        let UpdateAgentRequest { agent, update_mask, validate_only } = request.into_inner();
        let patch = required("agent", agent)?;
        self.to_the_end(async move |api| {
            let change = |settings| {
                let old = Agent { settings: Some(settings), ..Default::default() };
                let new = mask::apply("Agent", &old, &patch, update_mask.as_ref())?;
                Ok(new.settings.unwrap_or_default())
            };
            let updated = api.agent(&patch.name)?.update(&patch.etag, change, validate_only).await;
            updated.map_err(|error| match error.field() {
                Some("update_mask") | None => error,
                Some(_) => error.at("agent"),
            })
        })
        .await
    }

    async fn pause_agent(&self, request: Request<PauseAgentRequest>) -> Reply<Agent> {
        let PauseAgentRequest { name, activity } = request.into_inner();
        self.to_the_end(async move |api| api.agent(&name)?.set_paused(activity, true).await).await
    }

    async fn resume_agent(&self, request: Request<ResumeAgentRequest>) -> Reply<Agent> {
        let ResumeAgentRequest { name, activity } = request.into_inner();
        self.to_the_end(async move |api| api.agent(&name)?.set_paused(activity, false).await).await
    }

    async fn retry_agent(&self, request: Request<RetryAgentRequest>) -> Reply<Agent> {
        Ok(Response::new(self.agent(&request.into_inner().name)?.retry_now().await?))
    }
}

#[tonic::async_trait]
impl ForwardService for Api {
    type ForwardStream = Responses<ForwardResponse>;

    async fn forward(
        &self,
        request: Request<Streaming<ForwardRequest>>,
    ) -> Reply<Self::ForwardStream> {
        let (api, requests) = (self.clone(), self.until_stopped(super::requests(request)));
        let answers = async move {
            let (first, rest) = first_and_rest(requests).await?;
            let Some(Frame::Hello(hello)) = first.frame else {
                return Err(Error::invalid("hello", "send Hello first"));
            };
            let connection = api.context.connections.get(&hello.connection)?;
            let frames = rest.map(|request| required("frame", request?.frame));
            let tasks = api.context.tasks.clone();
            api.agents.of(connection).receive(connection, hello.sender, tasks, frames)
        };
        let answers = futures_util::stream::once(answers).try_flatten();
        Ok(super::respond(answers.map_ok(|answer| ForwardResponse { frame: Some(answer) })))
    }
}
