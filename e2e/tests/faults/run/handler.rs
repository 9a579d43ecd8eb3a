//! The application's push handler. It spawns no task, so its listener and connections stop and suspend with the
//! application.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use e2e::harness::ms;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::header::LOCATION;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::app::SharedState;
use super::failing_handler::{Behavior, HandlerCall, MAX_DELIVERIES};
use super::history::{
    DeliveryOutcome, ObservedDelivery, Workload, format_body, format_refusal, format_reply,
};
use super::http_workload::REQUEST_TIMEOUT;

const REDIRECT_PREFIX: &str = "/redirected/";

pub async fn serve(shared: &SharedState, port: u16) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    for workload in [Workload::Pushed, Workload::Failing] {
        let mut history = shared.recorder.history();
        history
            .last_successes
            .entry(format_job_name(workload))
            .or_default();
    }
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let service = service_fn(move |request| handle_request(shared, request));
                connections.push(http1::Builder::new().serve_connection(TokioIo::new(accepted?.0), service));
            }
            Some(_) = connections.next() => {}
        }
    }
}

fn format_job_name(workload: Workload) -> String {
    format!("handle {}", workload.name())
}

async fn handle_request(shared: &SharedState, request: Request<Incoming>) -> Result<Response<String>> {
    let (parts, body) = request.into_parts();
    let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
    let path = parts.uri.path();
    let workload = Workload::ALL
        .into_iter()
        .find(|workload| path.ends_with(workload.name()))
        .with_context(|| format!("{path} is not the path of a workload"))?;
    let recorder = &shared.recorder;
    let Some(delivery) =
        recorder
            .history()
            .record_delivery(workload, &body, recorder.now(), DeliveryOutcome::Unsettled)
    else {
        return Ok(Response::default());
    };
    let (response, outcome) = if workload != Workload::Failing {
        create_reply(shared, delivery, body).await?
    } else if path.starts_with(REDIRECT_PREFIX) {
        (Response::default(), DeliveryOutcome::AckUnconfirmed)
    } else {
        let delivery_count = parts.headers["queueside-delivery-count"].to_str()?.parse()?;
        create_failing_response(shared, delivery, delivery_count)?
    };
    let mut history = recorder.history();
    history.settle(delivery, outcome);
    if outcome == DeliveryOutcome::AckUnconfirmed {
        history
            .last_successes
            .insert(format_job_name(workload), recorder.now());
    }
    Ok(response)
}

/// Occasionally fails, refuses a request, or responds at about the time when the request times out.
async fn create_reply(
    shared: &SharedState,
    delivery: usize,
    mut body: String,
) -> Result<(Response<String>, DeliveryOutcome)> {
    let ObservedDelivery { number, workload, .. } = shared.recorder.history().deliveries[delivery];
    if workload == Workload::Requested
        && let Some(refusal) = format_refusal(number)
    {
        return Ok((
            Response::builder().status(422).body(refusal)?,
            DeliveryOutcome::Rejected,
        ));
    }
    match fastrand::u32(..200) {
        0 => {
            return Ok((
                Response::builder().status(500).body(String::new())?,
                DeliveryOutcome::Unsettled,
            ));
        }
        1 => sleep(REQUEST_TIMEOUT - ms(50) + ms(fastrand::u64(..200))).await,
        _ => {}
    }
    if workload == Workload::Requested && shared.inject_wrong_reply.load(Relaxed) {
        body = format_body(0);
    }
    Ok((
        Response::new(format_reply(&body)),
        DeliveryOutcome::AckUnconfirmed,
    ))
}

/// Records the call, and responds as the message's [`Behavior`] says. An error closes the connection.
fn create_failing_response(
    shared: &SharedState,
    delivery: usize,
    delivery_count: u32,
) -> Result<(Response<String>, DeliveryOutcome)> {
    let mut history = shared.recorder.history();
    let ObservedDelivery { number, at, .. } = history.deliveries[delivery];
    let calls = history.handler_calls.entry(number).or_default();
    let behavior = Behavior::for_message(number).after_calls(calls.len());
    calls.push(HandlerCall {
        at,
        delivery_count,
        behavior,
    });
    let mut response = Response::builder();
    let (status, outcome) = match behavior {
        Behavior::Accept => (200, DeliveryOutcome::AckUnconfirmed),
        Behavior::Redirect => {
            response = response.header(LOCATION, format!("{REDIRECT_PREFIX}{}", Workload::Failing.name()));
            (307, DeliveryOutcome::Unsettled)
        }
        Behavior::FailAtFirst(status) | Behavior::BusyAtFirst(status) => (status, DeliveryOutcome::Unsettled),
        Behavior::DisconnectAtFirst => bail!("the handler closes the connection"),
        Behavior::AlwaysFail if delivery_count < MAX_DELIVERIES => (500, DeliveryOutcome::Unsettled),
        Behavior::AlwaysFail => (500, DeliveryOutcome::Rejected),
        Behavior::Reject(status) => (status, DeliveryOutcome::Rejected),
    };
    Ok((response.status(status).body(String::new())?, outcome))
}
