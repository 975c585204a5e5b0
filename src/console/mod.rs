//! The console: static pages, and the JSON bridge through which they call the API.

mod bridge;
mod codec;
mod failure;
mod pages;
mod shield;

use std::sync::Arc;

use axum::{Router, middleware};
use tonic::service::Routes;

use self::bridge::Bridge;
pub use self::shield::HostName;
use crate::{
    api::{Guard, Intake},
    budget::Budget,
};

/// Its pages load from before the stores are opened, and its calls work once it is started.
#[derive(Default)]
pub struct Console(Bridge);

impl Console {
    pub fn set_started(&self, routes: Routes, budget: Budget, intake: Intake) {
        self.0.set_started(routes, budget, intake);
    }

    /// It answers to IP addresses, `localhost` and `hosts`.
    pub fn router(&self, guard: Guard, hosts: Vec<HostName>) -> Router {
        let calls = self.0.router().route_layer(guard.clone());
        calls
            .route_layer(middleware::map_response(failure::explain_refusal))
            .route_layer(middleware::from_fn(shield::check_site))
            .merge(pages::router().route_layer(guard))
            .route_layer(middleware::from_fn_with_state(Arc::new(hosts), shield::check_host))
            .route_layer(middleware::map_response(shield::confine))
    }
}
