//! The application's jobs that use the HTTP API.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use e2e::harness::{ApiRequest, ApiResponse, ms, secs};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::sleep;

use super::app::Job;
use super::history::{DeliveryOutcome, MessageNumber, Workload, format_body};
use super::mixed_messages::Content;

pub const REQUEST_TIMEOUT: Duration = secs(2);

/// The fields of a problem, of an item in a batch response, or of a received message.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Item {
    status: u16,
    code: String,
    sent: String,
    text: String,
    token: String,
    responder_body: String,
}

impl Item {
    fn from_problem(response: &ApiResponse) -> Self {
        Self {
            status: response.status,
            ..serde_json::from_slice(&response.body).unwrap_or_default()
        }
    }
}

/// Sends `request` and records its duration. `parameter` is the query parameter that sets its timeout.
async fn send_timed(job: &Job<'_>, request: ApiRequest, parameter: &str) -> Result<ApiResponse> {
    let _timer = job.shared.recorder.start_timing(job.workload, REQUEST_TIMEOUT);
    request
        .query(parameter, format!("{}s", REQUEST_TIMEOUT.as_secs()))
        .into_future()
        .await
}

fn record_send_result(job: &Job, number: MessageNumber, item: &Item) {
    job.has_timed_out.store(item.status == 504, Relaxed);
    let mut history = job.shared.recorder.history();
    if item.status == 200 {
        history.record_confirm(number);
        let started_at = history.sends[number].at;
        drop(history);
        job.record_success(started_at);
    } else {
        history.record_send_error(number, item.status, &item.code, &item.sent);
        job.shared.queue_full_count.fetch_add(
            u64::from(job.workload == Workload::Bounded && item.status == 507),
            Relaxed,
        );
    }
}

fn parse_items<T: DeserializeOwned>(job: &Job, response: &ApiResponse) -> Vec<T> {
    serde_json::from_slice(&response.body).unwrap_or_else(|_| {
        job.shared
            .recorder
            .history()
            .protocol_errors
            .push(format!("the response is not an array: {response:?}"));
        Vec::new()
    })
}

pub async fn send(job: &Job<'_>) -> Result<()> {
    let number = job.next_messages().await.start;
    let response = send_timed(
        job,
        job.api.send(job.workload.name(), format_body(number)),
        "timeout",
    )
    .await?;
    record_send_result(job, number, &Item::from_problem(&response));
    Ok(())
}

pub async fn send_mixed(job: &Job<'_>) -> Result<()> {
    let number = job.next_messages().await.start;
    let content = Content::generate(number);
    let request = job
        .api
        .send(job.workload.name(), content.body)
        .header("Content-Type", content.content_type)
        .header("Queueside-Properties", content.properties.unwrap_or_default());
    let response = send_timed(job, request, "timeout").await?;
    record_send_result(job, number, &Item::from_problem(&response));
    Ok(())
}

pub async fn send_batch(job: &Job<'_>) -> Result<()> {
    let numbers = job.next_messages().await;
    let messages: Vec<_> = numbers
        .clone()
        .map(|number| format!(r#"{{"text":"{}"}}"#, format_body(number)))
        .collect();
    let request = job.api.post(&format!("/v1/send/{}/batch", job.workload.name()));
    let response = send_timed(job, request.body(format!("[{}]", messages.join(","))), "timeout").await?;
    if response.status == 200 {
        for (number, item) in numbers.zip(parse_items::<Item>(job, &response)) {
            record_send_result(job, number, &item);
        }
    } else {
        let problem = Item::from_problem(&response);
        for number in numbers {
            record_send_result(job, number, &problem);
        }
    }
    Ok(())
}

pub async fn request(job: &Job<'_>) -> Result<()> {
    let number = job.next_messages().await.start;
    let mut request = job.api.send_request(job.workload.name(), format_body(number));
    // When requests share a correlation id, only the choice of reply queue separates their replies.
    if number.is_multiple_of(3) {
        request = request.header("Queueside-Correlation-Id", "the same");
    }
    let response = send_timed(job, request, "timeout").await?;
    let item = Item::from_problem(&response);
    record_send_result(job, number, &item);
    let mut history = job.shared.recorder.history();
    match response.status {
        200 => history.replies.push((number, response.text())),
        // A request that has used up its deliveries has no such body.
        424 if !item.responder_body.is_empty() => {
            history.responder_errors.push((number, item.responder_body))
        }
        _ => {}
    }
    Ok(())
}

/// Receives a batch and acks most of it. A few messages are nacked, rejected, or left until their leases expire.
/// The contended workload also nacks a tenth.
pub async fn pull(job: &Job<'_>, max: usize) -> Result<()> {
    while job.workload == Workload::Bounded && job.shared.pause_bounded_consumer.load(Relaxed) {
        sleep(ms(20)).await;
    }
    let recorder = &job.shared.recorder;
    let started_at = job.shared.recorder.now();
    let response = send_timed(
        job,
        job.api
            .receive_batch(job.workload.name(), max)
            .query("lease", "5s"),
        "wait",
    )
    .await?;
    if response.status != 200 {
        recorder
            .history()
            .record_problem(response.status, &Item::from_problem(&response).code);
        sleep(ms(50)).await;
        return Ok(());
    }
    let mut acks = Vec::new();
    let mut other_settlements = Vec::new();
    for (delivery, token) in record_deliveries(job, &response) {
        match delivery % 2000 {
            0 => {}
            1 => other_settlements.push((delivery, token, "nack", DeliveryOutcome::Unsettled)),
            2 => other_settlements.push((delivery, token, "reject", DeliveryOutcome::Rejected)),
            index if job.workload == Workload::Contended && index.is_multiple_of(10) => {
                other_settlements.push((delivery, token, "nack?delay=0s", DeliveryOutcome::Unsettled));
                recorder.history().contended_nack_count += 1;
            }
            _ => acks.push((delivery, token)),
        }
    }
    if !acks.is_empty() {
        ack_batch(job, &acks).await?;
        job.record_success(started_at);
    }
    for (delivery, token, action, outcome) in other_settlements {
        recorder.history().settle(delivery, outcome);
        let response = job.api.settle(&token, action).await?;
        if response.status != 204 {
            let mut history = recorder.history();
            history.record_problem(response.status, &Item::from_problem(&response).code);
            history.settle(delivery, DeliveryOutcome::Unsettled);
        }
    }
    sleep(ms(10)).await;
    Ok(())
}

/// Records the messages of a received batch, and returns the delivery index and the token of each that was sent.
fn record_deliveries(job: &Job, response: &ApiResponse) -> Vec<(usize, String)> {
    let recorder = &job.shared.recorder;
    let outcome = DeliveryOutcome::Unsettled;
    if job.workload == Workload::Mixed {
        let record_message = |message: Value| {
            let content = Content::from_json(&message);
            let delivery = recorder
                .history()
                .record_mixed_delivery(&content, recorder.now(), outcome)?;
            Some((delivery, message["token"].as_str().unwrap_or_default().to_owned()))
        };
        return parse_items(job, response)
            .into_iter()
            .filter_map(record_message)
            .collect();
    }
    let record_item = |Item { text, token, .. }| {
        let delivery = recorder
            .history()
            .record_delivery(job.workload, &text, recorder.now(), outcome)?;
        Some((delivery, token))
    };
    parse_items(job, response)
        .into_iter()
        .filter_map(record_item)
        .collect()
}

async fn ack_batch(job: &Job<'_>, leases: &[(usize, String)]) -> Result<()> {
    let recorder = &job.shared.recorder;
    let tokens: Vec<&str> = leases.iter().map(|(_, token)| token.as_str()).collect();
    for (delivery, _) in leases {
        recorder
            .history()
            .settle(*delivery, DeliveryOutcome::AckUnconfirmed);
    }
    let timer = recorder.start_timing(job.workload, REQUEST_TIMEOUT);
    let response = job
        .api
        .post("/v1/deliveries/ack")
        .body(serde_json::to_vec(&tokens)?)
        .await?;
    drop(timer);
    let results: Vec<Item> = match response.status {
        200 => parse_items(job, &response),
        _ => leases.iter().map(|_| Item::from_problem(&response)).collect(),
    };
    let mut history = recorder.history();
    for ((delivery, _), result) in leases.iter().zip(results) {
        if result.status == 204 {
            history.settle(*delivery, DeliveryOutcome::Acked);
        } else {
            history.record_problem(result.status, &result.code);
            history.settle(*delivery, DeliveryOutcome::Unsettled);
        }
    }
    Ok(())
}
