//! Sends requests to the management API: selects a node, pages listings and classifies error responses.

use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::try_join_all;
use queueside_crds::error::{Reason, ResourceError};
use queueside_crds::model::ManagementConfig;
use queueside_crds::names::encode_path_segment;
use reqwest::{Method, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::provision::http_client::{ManagementClient, create_unreachable_error};

/// The largest page that the management API serves.
const PAGE_SIZE: usize = 500;
/// RabbitMQ formats and sorts the whole virtual host for each page, so the cost of paging is quadratic.
/// A listing with more pages than this is read in one request.
const MAX_PAGE_COUNT: usize = 4;

/// The management API of one virtual host.
pub struct RabbitMqClient {
    http: ManagementClient,
    urls: Vec<String>,
    /// The index in `urls` of the node that responded last. All nodes of a cluster serve the same data.
    preferred_node: AtomicUsize,
    virtual_host: String,
}

#[derive(Deserialize)]
struct Page<T> {
    items: Vec<T>,
    page_count: usize,
    filtered_count: usize,
}

impl RabbitMqClient {
    /// Creates a client for the nodes and the virtual host of `config`.
    pub fn new(http: ManagementClient, config: &ManagementConfig) -> Self {
        let strip_api_suffix = |url: &String| url.trim_end_matches('/').trim_end_matches("/api").to_owned();
        Self {
            http,
            urls: config.urls.iter().map(strip_api_suffix).collect(),
            preferred_node: AtomicUsize::new(0),
            virtual_host: config.virtual_host.clone(),
        }
    }

    /// The name of the virtual host.
    pub fn virtual_host(&self) -> &str {
        &self.virtual_host
    }

    /// Returns the path of `collection` within the virtual host, such as `queues/%2F`.
    pub fn format_collection_path(&self, collection: &str) -> String {
        format!("{collection}/{}", encode_path_segment(&self.virtual_host))
    }

    /// Returns the path of the object `name` in `collection`, such as `queues/%2F/orders`.
    pub fn format_object_path(&self, collection: &str, name: &str) -> String {
        let collection_path = self.format_collection_path(collection);
        format!("{collection_path}/{}", encode_path_segment(name))
    }

    /// Sends a write request. Deleting an object that does not exist succeeds.
    pub async fn write(&self, method: Method, path: &str, body: Option<Value>) -> Result<(), ResourceError> {
        let response = self.send_request(&method, path, body.as_ref()).await?;
        let is_already_deleted = method == Method::DELETE && response.status() == StatusCode::NOT_FOUND;
        if response.status().is_success() || is_already_deleted {
            return Ok(());
        }
        Err(classify_error(&method, response).await)
    }

    /// Reads `path`. Returns `None` if the response is 404.
    pub async fn get_optional<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, ResourceError> {
        let response = self.send_request(&Method::GET, path, None).await?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status if status.is_success() => response.json().await.map_err(create_unreachable_error),
            _ => Err(classify_error(&Method::GET, response).await),
        }
    }

    /// Reads `path`, which exists whenever the virtual host does.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ResourceError> {
        let value = self.get_optional(path).await?;
        value.ok_or_else(|| self.create_missing_host_error("create it on the broker"))
    }

    /// Returns the error for a virtual host that does not exist. `remedy` says how to get it created.
    pub fn create_missing_host_error(&self, remedy: &str) -> ResourceError {
        let message = format!(
            "the virtual host {:?} does not exist: {remedy}, or correct spec.virtualHost and spec.management.urls",
            self.virtual_host
        );
        ResourceError::new(Reason::BrokerRefused, message)
    }

    /// Reads the listing at `path`, which must end in a query string. The result includes every object whose
    /// name matches `name_pattern`, and may include others.
    pub async fn list_paged<T: DeserializeOwned>(
        &self,
        path: &str,
        name_pattern: &str,
    ) -> Result<Vec<T>, ResourceError> {
        let name_filter = encode_path_segment(name_pattern);
        let get_page = async |number: usize| {
            let query = format!("page={number}&page_size={PAGE_SIZE}&use_regex=true&name={name_filter}");
            self.get::<Page<T>>(&format!("{path}&{query}")).await
        };
        let first_page = get_page(1).await?;
        // Pages are selected by offset. If the count changes between two of them, an object may be in neither.
        if first_page.page_count <= MAX_PAGE_COUNT
            && let Ok(pages) = try_join_all((2..=first_page.page_count).map(get_page)).await
            && pages
                .iter()
                .all(|page| page.filtered_count == first_page.filtered_count)
        {
            let later_items = pages.into_iter().flat_map(|page| page.items);
            return Ok(first_page.items.into_iter().chain(later_items).collect());
        }
        self.get(path).await
    }

    /// Sends a request, and repeats a GET or DELETE once after a 500. RabbitMQ responds so if another client
    /// deletes the object between the check that it exists and the operation.
    async fn send_request(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Response, ResourceError> {
        let response = self.send_to_any_node(method, path, body).await?;
        let is_repeatable = matches!(*method, Method::GET | Method::DELETE);
        if is_repeatable && response.status() == StatusCode::INTERNAL_SERVER_ERROR {
            return self.send_to_any_node(method, path, body).await;
        }
        Ok(response)
    }

    /// Returns the response of the first node that responds, whatever its status. A PUT goes to one node
    /// only: another node would report success for an object that an aborted request left incomplete.
    async fn send_to_any_node(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Response, ResourceError> {
        let mut last_error = ResourceError::new(Reason::Invalid, "spec.management.urls is empty");
        let first_node = self.preferred_node.load(Ordering::Relaxed);
        for node in (first_node..self.urls.len()).chain(0..first_node) {
            let url = format!("{}/api/{path}", self.urls[node]);
            let mut request = self.http.request(method.clone(), &url);
            if let Some(body) = body {
                request = request.json(body);
            }
            match self.http.send(request).await {
                Ok(response) => {
                    self.preferred_node.store(node, Ordering::Relaxed);
                    return Ok(response);
                }
                Err(error) if method == Method::PUT => return Err(error),
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }
}

async fn classify_error(method: &Method, response: Response) -> ResourceError {
    const MAX_REASON_BYTES: usize = 500;
    let status = response.status();
    let body: Value = response.json().await.unwrap_or_default();
    let reason = body["reason"].as_str().unwrap_or("no reason given").trim();
    let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
    let message = format!("RabbitMQ responded {status}: {reason}");
    match status {
        StatusCode::UNAUTHORIZED => {
            let message = format!(
                "{message}; management.secretRef must name a user with the tag policymaker or administrator, \
                 and with full permissions on the virtual host"
            );
            // A user that may read every listing can still lack the permission to write one name.
            let reason = match *method {
                Method::GET => Reason::BrokerUnreachable,
                _ => Reason::BrokerRefused,
            };
            ResourceError::new(reason, message)
        }
        StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT => {
            ResourceError::new(Reason::BrokerUnreachable, message)
        }
        _ => ResourceError::new(Reason::BrokerRefused, message),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use queueside_crds::spec::BrokerType;

    use super::*;

    /// Returns a client of a server that responds 500 to its first `failure_count` requests, and then 404.
    async fn connect_to_failing_server(failure_count: usize) -> RabbitMqClient {
        #[allow(deprecated, reason = "the program installs the same provider")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let request_count = Arc::new(AtomicUsize::new(0));
        let respond = move || async move {
            if request_count.fetch_add(1, Ordering::Relaxed) < failure_count {
                StatusCode::INTERNAL_SERVER_ERROR
            } else {
                StatusCode::NOT_FOUND
            }
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = ManagementConfig {
            broker_type: BrokerType::RabbitMQ,
            urls: vec![format!("http://{}", listener.local_addr().unwrap())],
            credentials: Default::default(),
            tls: Default::default(),
            origin: None,
            virtual_host: "/".into(),
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(respond)).into_future());
        RabbitMqClient::new(
            ManagementClient::new("shop/main".into(), &config).unwrap(),
            &config,
        )
    }

    #[tokio::test]
    async fn delete_is_repeated_once_after_500_and_put_is_not() {
        for (method, failure_count, is_success_expected) in [
            (Method::DELETE, 1, true),
            (Method::DELETE, 2, false),
            (Method::PUT, 1, false),
        ] {
            let client = connect_to_failing_server(failure_count).await;
            let result = client.write(method.clone(), "policies/%2F/shared", None).await;
            assert_eq!(result.is_ok(), is_success_expected, "{method}: {result:?}");
            if let Err(error) = result {
                assert!(error.message.contains("500"), "{method}: {error:?}");
            }
        }
    }
}
