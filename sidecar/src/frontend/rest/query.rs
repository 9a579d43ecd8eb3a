//! The query parameters of each route.
//!
//! An unknown parameter is an error, so that a misspelled option is never ignored. Values are parsed in the
//! handlers, so that an error can name its parameter.

use http::Uri;
use http::request::Parts;
use queueside_messaging::Error;
use queueside_messaging::limits::MAX_BATCH_SIZE;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use crate::http_common::headers::reject_transaction_token;

pub fn parse_query<T: DeserializeOwned>(uri: &Uri) -> Result<T, Error> {
    serde_urlencoded::from_str(uri.query().unwrap_or_default())
        .map_err(|error| Error::bad_request(format!("invalid query: {error}")))
}

/// Parses the query of a receive or settlement. Neither can join a handler's transaction.
pub fn parse_non_transactional_query<T: DeserializeOwned>(head: &Parts) -> Result<T, Error> {
    reject_transaction_token(&head.headers, "a receive, settlement or reply")?;
    parse_query(&head.uri)
}

/// Parses the parameter `max`. The client checks its range.
pub fn parse_max(text: Option<&str>) -> Result<Option<usize>, Error> {
    let Some(text) = text else {
        return Ok(None);
    };
    match text.parse() {
        Ok(max) => Ok(Some(max)),
        Err(_) => Err(Error::bad_request(format!(
            "max is {text:?}, and must be from 1 to {MAX_BATCH_SIZE}"
        ))),
    }
}

/// The query of a route that has no parameters.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EmptyQuery {}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TimeoutQuery {
    /// How long to wait for the confirmation of a send, or for the reply to a request.
    #[param(example = "30s")]
    pub timeout: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SendBatchQuery {
    /// How long to wait for the confirmation of a send, or for the reply to a request.
    #[param(example = "30s")]
    pub timeout: Option<String>,
    /// Sends all messages in one transaction.
    pub atomic: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReceiveQuery {
    /// How long to wait for a message.
    #[param(example = "20s")]
    pub wait: Option<String>,
    /// How long a message may stay unsettled before it is redelivered.
    #[param(example = "30s")]
    pub lease: Option<String>,
    /// The token of a message to ack before receiving.
    #[param(example = "k3f9x2-17")]
    pub ack: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReceiveBatchQuery {
    /// The maximum number of messages.
    #[param(example = "100")]
    pub max: Option<String>,
    /// How long to wait for a message.
    #[param(example = "20s")]
    pub wait: Option<String>,
    /// How long a message may stay unsettled before it is redelivered.
    #[param(example = "30s")]
    pub lease: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WaitQuery {
    /// How long to wait for a message.
    #[param(example = "20s")]
    pub wait: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct MaxQuery {
    /// The maximum number of messages.
    #[param(example = "100")]
    pub max: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct BrowseQuery {
    /// The maximum number of messages.
    #[param(example = "100")]
    pub max: Option<String>,
    /// A JMS message selector.
    #[param(example = "region = 'EU'")]
    pub selector: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct NackQuery {
    /// The delay before redelivery.
    #[param(example = "5s")]
    pub delay: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RejectQuery {
    /// The text to record in the dead-letter reason.
    #[param(example = "no such customer")]
    pub reason: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExtendQuery {
    /// How long a message may stay unsettled before it is redelivered.
    #[param(example = "30s")]
    pub lease: Option<String>,
}
