//! A client for Jolokia, the HTTP bridge to JMX through which Artemis and ActiveMQ Classic are managed.
//!
//! Jolokia reports a failed request inside an HTTP 200, so each [`JolokiaResponse`] has its own status. A name from a
//! resource is never part of a URL, and is part of an MBean name only after validation.

use std::sync::Arc;

use futures::future::join_all;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::ManagementConfig;
use reqwest::header::ORIGIN;
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use url::Url;

use super::http_client::{ManagementClient, create_unreachable_error};

/// The Jolokia agent at one of the management URLs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Agent {
    url: String,
    /// `scheme://host:port`. Identifies the node in messages, and is the default `Origin` header.
    pub origin: String,
}

impl Agent {
    /// Appends `default_path` if `management_url` has no path.
    fn new(management_url: &str, default_path: &str) -> Self {
        let parsed_url = Url::parse(management_url).ok();
        let has_path = parsed_url.as_ref().is_some_and(|url| url.path() != "/");
        let path = if has_path { "" } else { default_path };
        Self {
            url: format!("{}{path}/", management_url.trim_end_matches('/')),
            origin: parsed_url.map_or_else(
                || management_url.to_owned(),
                |url| url.origin().ascii_serialization(),
            ),
        }
    }
}

/// An active broker node.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// The agent in the node's JVM.
    pub agent: Agent,
    /// The name of the broker MBean.
    pub mbean: String,
}

impl Node {
    /// Builds a request that invokes `operation` on the broker MBean.
    pub fn build_exec_request(&self, operation: &str, arguments: Value) -> Value {
        json!({"type": "exec", "mbean": self.mbean, "operation": operation, "arguments": arguments})
    }
}

/// Builds a request for `attributes` of `mbean`, which may be a pattern.
pub fn build_read_request(mbean: &str, attributes: &[&str]) -> Value {
    json!({"type": "read", "mbean": mbean, "attribute": attributes})
}

/// Describes how to find the broker MBean of one broker type.
pub struct BrokerMBeanSpec {
    /// The broker type, for error messages.
    pub name: &'static str,
    /// The path at which the distribution serves Jolokia.
    pub path: &'static str,
    /// An MBean name pattern that matches only the broker MBean.
    pub pattern: &'static str,
    /// The attribute that distinguishes an active broker from a passive backup, and its value on an active one.
    pub active: (&'static str, bool),
}

/// The result of one request.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct JolokiaResponse {
    status: u16,
    value: Value,
    error: String,
}

impl JolokiaResponse {
    /// Returns the value, or the broker's error.
    pub fn into_value(self) -> Result<Value, ResourceError> {
        match self.status {
            200 => Ok(self.value),
            403 => Err(create_forbidden_error(&self.error)),
            _ => Err(ResourceError::new(
                Reason::BrokerRefused,
                format!("the broker responded: {}", self.error),
            )),
        }
    }

    /// Deserializes the value.
    pub fn parse<T: DeserializeOwned>(self) -> Result<T, ResourceError> {
        serde_json::from_value(self.into_value()?).map_err(create_parse_error)
    }

    /// Deserializes the value of an operation that returns JSON in a string.
    pub fn parse_text<T: DeserializeOwned>(self) -> Result<T, ResourceError> {
        serde_json::from_str(&self.parse::<String>()?).map_err(create_parse_error)
    }

    /// Deserializes the attributes of each MBean that a pattern matched.
    pub fn parse_mbeans<T: DeserializeOwned>(self) -> Result<Vec<T>, ResourceError> {
        let mbeans = self.into_matches()?.into_values();
        mbeans
            .map(|attributes| serde_json::from_value(attributes).map_err(create_parse_error))
            .collect()
    }

    /// Returns the attributes of each MBean that a pattern matched, by MBean name.
    fn into_matches(self) -> Result<Map<String, Value>, ResourceError> {
        if self.status == 404 {
            Ok(Map::new())
        } else {
            self.parse()
        }
    }

    /// Succeeds if the request succeeded, or if its error text contains `code`.
    pub fn ignore_error_code(self, code: &str) -> Result<(), ResourceError> {
        if !self.error.contains(code) {
            self.into_value()?;
        }
        Ok(())
    }
}

fn create_forbidden_error(error: &str) -> ResourceError {
    if error.contains("Origin") || error.contains("No access from client") {
        let message = format!(
            "Jolokia denies access to the operator: allow the operator's address and Origin in the broker's \
             jolokia-access.xml, or set spec.management.origin ({error})"
        );
        return ResourceError::new(Reason::BrokerUnreachable, message);
    }
    let remedy = if error.contains("forbidden") {
        "add the operation to <allow> in the broker's jolokia-access.xml, or remove it from the deny list"
    } else {
        "check the permissions of the user in spec.management.secretRef"
    };
    ResourceError::new(
        Reason::BrokerRefused,
        format!("Jolokia refused the request: {remedy} ({error})"),
    )
}

/// Returns the error for a response that does not have the expected format.
pub fn create_parse_error(cause: impl std::fmt::Display) -> ResourceError {
    ResourceError::new(
        Reason::BrokerRefused,
        format!("cannot parse the broker's response: {cause}"),
    )
}

/// The result of querying every management URL. Passive backups are in neither list.
pub struct Nodes {
    /// The nodes that serve clients. Never empty.
    pub active: Vec<Arc<Node>>,
    /// The error of each URL that could not be queried.
    pub failures: Vec<ResourceError>,
}

/// A client for all nodes of one Broker.
pub struct Jolokia {
    client: ManagementClient,
    agents: Vec<Agent>,
    /// `spec.management.origin`.
    origin_override: Option<String>,
    mbean_spec: &'static BrokerMBeanSpec,
}

impl Jolokia {
    /// Creates the client. Sends no request.
    pub fn new(
        client: ManagementClient,
        config: &ManagementConfig,
        mbean_spec: &'static BrokerMBeanSpec,
    ) -> Self {
        let agents = config
            .urls
            .iter()
            .map(|url| Agent::new(url, mbean_spec.path))
            .collect();
        Self {
            client,
            agents,
            origin_override: config.origin.clone(),
            mbean_spec,
        }
    }

    /// Queries every management URL. Fails unless at least one node is active.
    pub async fn discover_nodes(&self) -> Result<Nodes, ResourceError> {
        let mut nodes = Nodes {
            active: Vec::new(),
            failures: Vec::new(),
        };
        for result in join_all(self.agents.iter().map(|agent| self.find_active_node(agent))).await {
            match result {
                Ok(node) => nodes.active.extend(node.map(Arc::new)),
                Err(error) => nodes.failures.push(error),
            }
        }
        if !nodes.active.is_empty() {
            return Ok(nodes);
        }
        Err(nodes.failures.into_iter().next().unwrap_or_else(|| {
            let message = "no node in spec.management.urls is active: add the URL of the active node";
            ResourceError::new(Reason::BrokerUnreachable, message)
        }))
    }

    /// Returns `None` if the broker at `agent` is a passive backup.
    async fn find_active_node(&self, agent: &Agent) -> Result<Option<Node>, ResourceError> {
        let BrokerMBeanSpec {
            name,
            pattern,
            active: (attribute, active_value),
            ..
        } = *self.mbean_spec;
        let brokers = self
            .send_request(agent, build_read_request(pattern, &[attribute]))
            .await?
            .into_matches()?;
        match Vec::from_iter(brokers).as_slice() {
            [(mbean, attributes)] if attributes[attribute] == active_value => Ok(Some(Node {
                agent: agent.clone(),
                mbean: mbean.clone(),
            })),
            [_] => Ok(None),
            brokers => {
                let message = format!(
                    "Jolokia at {} shows {} {name} brokers, expected 1",
                    agent.origin,
                    brokers.len()
                );
                Err(ResourceError::new(Reason::BrokerUnreachable, message))
            }
        }
    }

    /// Invokes `operation` on the broker MBean of `node`.
    pub async fn execute_operation(
        &self,
        node: &Node,
        operation: &str,
        arguments: Value,
    ) -> Result<JolokiaResponse, ResourceError> {
        self.send_request(&node.agent, node.build_exec_request(operation, arguments))
            .await
    }

    async fn send_request(&self, agent: &Agent, request: Value) -> Result<JolokiaResponse, ResourceError> {
        self.send_batch(agent, vec![request]).await?.take_next()
    }

    /// Sends `requests` in one HTTP request. They run in order, and a failure does not stop the later ones.
    pub async fn send_batch(
        &self,
        agent: &Agent,
        requests: Vec<Value>,
    ) -> Result<BatchResponse, ResourceError> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Body {
            Batch(Vec<JolokiaResponse>),
            /// The whole batch was refused.
            Single(JolokiaResponse),
        }
        let request = self
            .client
            .request(Method::POST, &agent.url)
            .query(&[("includeStackTrace", "false"), ("includeRequest", "false")])
            .header(ORIGIN, self.origin_override.as_ref().unwrap_or(&agent.origin))
            .json(&requests);
        let response = self.client.send(request).await?;
        let status = response.status();
        match serde_json::from_slice(&response.bytes().await.map_err(create_unreachable_error)?) {
            Ok(Body::Batch(responses)) if status.is_success() => Ok(BatchResponse(responses.into_iter())),
            Ok(Body::Single(response)) if response.status == 403 => {
                Err(create_forbidden_error(&response.error))
            }
            _ => {
                let remedy = match status {
                    StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                        "check the login in spec.management.secretRef"
                    }
                    _ => "check that spec.management.urls point to Jolokia",
                };
                Err(ResourceError::new(
                    Reason::BrokerUnreachable,
                    format!("{} responded {status}: {remedy}", agent.url),
                ))
            }
        }
    }
}

/// The responses to a batch, in the order of its requests.
pub struct BatchResponse(std::vec::IntoIter<JolokiaResponse>);

impl BatchResponse {
    /// Returns the response to the next request.
    pub fn take_next(&mut self) -> Result<JolokiaResponse, ResourceError> {
        self.0
            .next()
            .ok_or_else(|| create_parse_error("the batch has fewer responses than requests"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn url_without_path_gets_default_path() {
        for (url, expected_url) in [
            ("http://mq:8161", "http://mq:8161/api/jolokia/"),
            ("http://mq:8161/", "http://mq:8161/api/jolokia/"),
            ("http://mq:8161/jolokia", "http://mq:8161/jolokia/"),
        ] {
            let expected = Agent {
                url: expected_url.to_owned(),
                origin: "http://mq:8161".to_owned(),
            };
            assert_eq!(Agent::new(url, "/api/jolokia"), expected);
        }
    }
}
