//! The operator behind a management API that responds 429 Too Many Requests.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use e2e::fixtures::create_http_client_builder;
use http::header::{CONTENT_TYPE, HOST, RETRY_AFTER};
use http::{HeaderMap, StatusCode, Uri};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &BrokerKind::ALL,
        test_cases![rate_limited_requests_are_retried_without_an_outage],
    );
}

/// An HTTP proxy that rejects the first request, and then every fourth.
struct RateLimiter {
    upstream_url: String,
    client: reqwest::Client,
    request_times: Mutex<Vec<Instant>>,
}

async fn handle_request(
    State(limiter): State<Arc<RateLimiter>>,
    method: Method,
    uri: Uri,
    mut headers: HeaderMap,
    body: Bytes,
) -> Result<Response, StatusCode> {
    let request_index = {
        let mut request_times = limiter.request_times.lock();
        request_times.push(Instant::now());
        request_times.len() - 1
    };
    if request_index == 0 {
        return Ok((StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "2")]).into_response());
    }
    if request_index % 4 == 0 {
        return Err(StatusCode::TOO_MANY_REQUESTS);
    }
    headers.remove(HOST);
    let request = limiter
        .client
        .request(method, format!("{}{uri}", limiter.upstream_url))
        .headers(headers)
        .body(body);
    let response = request.send().await.map_err(|_| StatusCode::BAD_GATEWAY)?;
    let status = response.status();
    let body = response.bytes().await.map_err(|_| StatusCode::BAD_GATEWAY)?;
    Ok((status, [(CONTENT_TYPE, "application/json")], body).into_response())
}

async fn rate_limited_requests_are_retried_without_an_outage(context: &OperatorTestContext) -> Result<()> {
    const QUEUE_COUNT: usize = 5;
    let limiter = Arc::new(RateLimiter {
        upstream_url: context.broker.management_url(),
        client: create_http_client_builder().pool_max_idle_per_host(0).build()?,
        request_times: Mutex::default(),
    });
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let proxy_url = format!("http://{}", listener.local_addr()?);
    let mut server = JoinSet::new();
    server.spawn(
        axum::serve(
            listener,
            Router::new().fallback(handle_request).with_state(limiter.clone()),
        )
        .into_future(),
    );
    context
        .get_main_broker()
        .merge_patch(json!({"spec": {"management": {"urls": [proxy_url]}}}))
        .await?;
    context.get_main_broker().wait_until_ready().await?;

    for index in 0..QUEUE_COUNT {
        context.shop.apply_queue(&format!("q{index}"), "").await?;
    }
    context
        .shop
        .wait_for_reason_count("Queue", "Ready", QUEUE_COUNT)
        .await?;
    for index in 0..QUEUE_COUNT {
        assert_eq!(context.get_depth(&format!("q{index}")).await?, Some(0));
    }

    assert!(
        context
            .get_metric("operator_broker_calls_total status=429")
            .await?
            >= 2.0
    );
    for result in ["failed", "refused"] {
        let batch_count = context
            .get_metric(&format!("operator_reconciles_total result={result}"))
            .await?;
        assert_eq!(batch_count, 0.0, "a reconcile batch had the result {result}");
    }
    // Requests that were concurrent with the first one arrive early. The retry of the first must not.
    let request_times = limiter.request_times.lock();
    let longest_gap = request_times
        .iter()
        .take(16)
        .collect::<Vec<_>>()
        .windows(2)
        .map(|pair| *pair[1] - *pair[0])
        .max();
    assert!(
        longest_gap >= Some(ms(1500)),
        "Retry-After: 2 was not honored: the longest gap was {longest_gap:?}"
    );
    Ok(())
}
