use tokio::sync::{mpsc, oneshot, watch};
use tonic::{Request, Response};

use super::{Api, Call, Reply, open};
use crate::{
    error::{Error, Result},
    message::Destination,
    proto::{
        ConfigurationStatus, DiagnoseRequest, DiagnoseResponse, GetConfigurationStatusRequest,
        ReloadConfigurationRequest, server_service_server::ServerService,
    },
};

/// The API's end of the task that follows the configuration file.
#[derive(Clone)]
pub struct Configuration {
    pub status: watch::Receiver<ConfigurationStatus>,
    /// Asks for a reload, and says where to answer.
    pub reloads: mpsc::Sender<oneshot::Sender<Result<ConfigurationStatus>>>,
}

impl Configuration {
    pub(super) fn status(&self) -> ConfigurationStatus {
        self.status.borrow().clone()
    }
}

#[tonic::async_trait]
impl ServerService for Api {
    async fn diagnose(&self, request: Request<DiagnoseRequest>) -> Reply<DiagnoseResponse> {
        let (Call { caller, .. }, DiagnoseRequest { destination }) = open(request)?;
        let only = (!destination.is_empty()).then(|| Destination::parse_field(&destination));
        Ok(Response::new(self.find_trouble(&caller, only.transpose()?.as_ref()).await))
    }

    async fn get_configuration_status(
        &self,
        _: Request<GetConfigurationStatusRequest>,
    ) -> Reply<ConfigurationStatus> {
        Ok(Response::new(self.configuration.status()))
    }

    async fn reload_configuration(
        &self,
        request: Request<ReloadConfigurationRequest>,
    ) -> Reply<ConfigurationStatus> {
        self.to_the_end(&Call::of(&request)?, Some("configuration".into()), async move |api| {
            let (reply, answer) = oneshot::channel();
            let _ = api.configuration.reloads.send(reply).await;
            answer.await.unwrap_or_else(|_| Err(Error::shutting_down()))
        })
        .await
    }
}
