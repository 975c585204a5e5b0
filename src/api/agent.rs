use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, future::try_join_all};
use tonic::{Request, Response, Streaming};

use super::{Api, Call, Reply, Responses, first_and_rest, mask, open, required};
use crate::{
    access::{Caller, Right, Thing},
    error::{Error, Reason, Result},
    forward,
    proto::{
        agent_service_server::AgentService, forward_request::Frame,
        forward_response::Frame as Answer, forward_service_server::ForwardService, *,
    },
};

impl Api {
    fn agent(&self, call: &Call, right: Right, name: &str) -> Result<Arc<forward::Agent>> {
        call.caller.check(right, Thing::Connection(name))?;
        Ok(self.agents.of(self.context.connections.get(name)?).clone())
    }

    async fn set_paused(
        &self,
        call: &Call,
        name: &str,
        activity: i32,
        paused: bool,
    ) -> Reply<Agent> {
        let agent = self.agent(call, Right::Admin, name)?;
        let subject = Some(agent.name.clone());
        self.to_the_end(call, subject, async move |_| agent.set_paused(activity, paused).await)
            .await
    }
}

fn check_parcels(caller: &Caller, connection: &str, frame: &Frame) -> Result<()> {
    let parcels = match frame {
        Frame::Window(window) => &window.parcels[..],
        Frame::Large(parcel) => std::slice::from_ref(parcel),
        Frame::Hello(_) | Frame::Chunk(_) | Frame::Finish(_) => &[],
    };
    let check =
        |parcel: &Parcel| caller.check_messages(connection, &parcel.destination, &parcel.message);
    parcels.iter().try_for_each(check).map_err(|e| Reason::PermissionDenied.because(e.to_string()))
}

/// A message that may not be sent is refused, so that it does not hold up those behind it.
fn refuse_forbidden(error: Error) -> Result<Answer> {
    match error.reason() {
        Reason::PermissionDenied => Ok(Answer::Refused(error.to_string())),
        _ => Err(error),
    }
}

#[tonic::async_trait]
impl AgentService for Api {
    async fn list_agents(&self, request: Request<ListAgentsRequest>) -> Reply<ListAgentsResponse> {
        let Call { caller, .. } = Call::of(&request)?;
        let visible =
            self.agents.iter().filter(|a| caller.may(Right::Read, Thing::Connection(&a.name)));
        let described: Vec<_> = visible.map(|agent| agent.describe()).collect();
        Ok(Response::new(ListAgentsResponse { agents: try_join_all(described).await? }))
    }

    async fn get_agent(&self, request: Request<GetAgentRequest>) -> Reply<Agent> {
        let (call, GetAgentRequest { name }) = open(request)?;
        Ok(Response::new(self.agent(&call, Right::Read, &name)?.describe().await?))
    }

    async fn update_agent(&self, request: Request<UpdateAgentRequest>) -> Reply<Agent> {
        let (call, UpdateAgentRequest { agent, update_mask, validate_only }) = open(request)?;
        let patch = required("agent", agent)?;
        let agent = self.agent(&call, Right::Admin, &patch.name)?;
        self.to_the_end(&call, (!validate_only).then(|| agent.name.clone()), async move |_| {
            let change = |settings| {
                let old = Agent { settings: Some(settings), ..Default::default() };
                let new = mask::apply("Agent", &old, &patch, update_mask.as_ref())?;
                Ok(new.settings.unwrap_or_default())
            };
            let updated = agent.update(&patch.etag, change, validate_only).await;
            updated.map_err(|error| match error.field() {
                Some("update_mask") | None => error,
                Some(_) => error.at("agent"),
            })
        })
        .await
    }

    async fn pause_agent(&self, request: Request<PauseAgentRequest>) -> Reply<Agent> {
        let (call, PauseAgentRequest { name, activity }) = open(request)?;
        self.set_paused(&call, &name, activity, true).await
    }

    async fn resume_agent(&self, request: Request<ResumeAgentRequest>) -> Reply<Agent> {
        let (call, ResumeAgentRequest { name, activity }) = open(request)?;
        self.set_paused(&call, &name, activity, false).await
    }

    async fn retry_agent(&self, request: Request<RetryAgentRequest>) -> Reply<Agent> {
        let (call, RetryAgentRequest { name }) = open(request)?;
        let agent = self.agent(&call, Right::Admin, &name)?;
        self.to_the_end(&call, Some(agent.name.clone()), async move |_| agent.retry_now().await)
            .await
    }
}

#[tonic::async_trait]
impl ForwardService for Api {
    type ForwardStream = Responses<ForwardResponse>;

    async fn forward(
        &self,
        request: Request<Streaming<ForwardRequest>>,
    ) -> Reply<Self::ForwardStream> {
        let (api, (caller, requests)) = (self.clone(), self.requests(request)?);
        let answers = async move {
            let (first, rest) = first_and_rest(requests).await?;
            let Some(Frame::Hello(hello)) = first.frame else {
                return Err(Error::invalid("hello", "send Hello first"));
            };
            caller.check(Right::Send, Thing::PartOf(&hello.connection))?;
            let connection = api.context.connections.get(&hello.connection)?;
            let user = caller.name().to_owned();
            let frames = rest.map(move |request| {
                let frame = required("frame", request?.frame)?;
                check_parcels(&caller, &hello.connection, &frame).map(|()| frame)
            });
            let (agent, tasks) = (api.agents.of(connection), api.context.tasks.clone());
            let answers = agent.receive(connection, &user, hello.sender, tasks, frames)?;
            Ok(answers.map(|answer| answer.or_else(refuse_forbidden)))
        };
        let answers = futures_util::stream::once(answers).try_flatten();
        Ok(super::respond(answers.map_ok(|answer| ForwardResponse { frame: Some(answer) })))
    }
}
