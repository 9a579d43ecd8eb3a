//! The path parameters under `/v1/brokers`: they look up the resources that they name, and format their URLs.

use std::sync::Arc;

use queueside_config::encode_path_segment;
use queueside_messaging::Error;
use queueside_messaging::jms::{Connection, Session};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::frontend::FrontendState;

/// The body budget key of every route under `/v1/brokers`.
pub const BUDGET_KEY: &str = "/brokers";

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct BrokerPath {
    /// The broker's name.
    pub broker: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct ConnectionPath {
    /// The broker's name.
    pub broker: String,
    /// The connection's id.
    pub connection: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct SessionPath {
    /// The broker's name.
    pub broker: String,
    /// The connection's id.
    pub connection: String,
    /// The session's id.
    pub session: u64,
}

impl ConnectionPath {
    pub fn get_connection(&self, state: &FrontendState) -> Result<Arc<Connection>, Error> {
        state
            .client
            .jms_connections()
            .get_connection(&self.broker, &self.connection)
    }
}

impl SessionPath {
    pub fn get_connection(&self, state: &FrontendState) -> Result<Arc<Connection>, Error> {
        state
            .client
            .jms_connections()
            .get_connection(&self.broker, &self.connection)
    }

    pub fn get_session(&self, state: &FrontendState) -> Result<Arc<Session>, Error> {
        self.get_connection(state)?.get_session(self.session)
    }
}

pub fn format_broker_href(broker: &str) -> String {
    format!("/v1/brokers/{}", encode_path_segment(broker))
}

pub fn format_connection_href(broker: &str, connection_id: &str) -> String {
    format!("{}/connections/{connection_id}", format_broker_href(broker))
}

pub fn format_session_href(broker: &str, connection_id: &str, session_id: u64) -> String {
    format!(
        "{}/sessions/{session_id}",
        format_connection_href(broker, connection_id)
    )
}
