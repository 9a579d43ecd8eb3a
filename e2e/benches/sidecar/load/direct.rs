//! Runs each operation on the load generator's own AMQP connection, without a sidecar.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use e2e::direct::{DirectClient, build_source, receive_available};
use e2e::fixtures::TestBroker;
use fe2o3_amqp::link::receiver::CreditMode;
use fe2o3_amqp::transaction::{Controller, Transaction, TransactionDischarge, TransactionPosting};
use fe2o3_amqp::types::messaging::{
    Body, Data, DistributionMode, Header, Message, MessageId, Properties, Source,
};
use fe2o3_amqp::types::primitives::Value;
use fe2o3_amqp::{Receiver, Sendable, Sender};
use queueside_config::Terminus;
use tokio::sync::{Mutex, oneshot};
use tokio::task::JoinSet;

use super::http_api::create_rotation;
use crate::case::{BATCH_SIZE, Case, Operation, PUBLISH_WINDOW};
use crate::recorder::Recorder;

pub async fn run(
    case: Case,
    broker: &TestBroker,
    queues: &[Terminus],
    recorder: &Rc<Recorder>,
) -> Result<()> {
    let mut direct = DirectClient::connect(broker).await?;
    let queue = &queues[0];
    match case.operation {
        Operation::Send | Operation::Unconfirmed => run_senders(case, &mut direct, queues, recorder).await?,
        Operation::Batch => run_senders(case.callers(PUBLISH_WINDOW), &mut direct, queues, recorder).await?,
        Operation::Request => {
            run_requesters(case, &mut direct, queue, &broker.get_dynamic_address(), recorder).await?
        }
        Operation::Pull => run_receivers(case, &mut direct, queue, recorder).await?,
        Operation::Transaction | Operation::Browse => {
            let mut callers = JoinSet::new();
            for _ in 0..case.callers {
                callers.spawn_local(run_on_dedicated_session(
                    case,
                    DirectClient::connect(broker).await?,
                    queue.clone(),
                    recorder.clone(),
                ));
            }
            recorder.join(callers).await?;
        }
        _ => {
            let mut receiver = direct.attach_receiver(queue).await?;
            while recorder.wait_for_next_request().await.is_some() {
                recorder.record(receive_available(&mut receiver).await?.len() as u64, None);
            }
            receiver.close().await?;
        }
    }
    direct.close().await
}

fn create_durable_message(case: Case) -> Sendable<Data> {
    let header = Header {
        durable: true,
        ..Header::default()
    };
    let message = Message::builder().header(header).data(case.size.body()).build();
    Sendable::builder()
        .message(message)
        .settled(case.operation == Operation::Unconfirmed)
        .build()
}

/// The callers share one link to each queue, and lock it only while they write.
async fn run_senders(
    case: Case,
    direct: &mut DirectClient,
    queues: &[Terminus],
    recorder: &Rc<Recorder>,
) -> Result<()> {
    let mut senders = Vec::new();
    for queue in queues {
        senders.push(Mutex::new(direct.attach_sender(queue).await?));
    }
    let shared = Rc::new((senders, create_durable_message(case)));
    let mut callers = JoinSet::new();
    for index in 0..case.callers {
        let shared = shared.clone();
        let recorder = recorder.clone();
        callers.spawn_local(async move {
            let (senders, message) = &*shared;
            let mut senders = create_rotation(senders, index, case.callers);
            let send = async || {
                let confirm = senders().lock().await.send_batchable_ref(message).await?;
                ensure!(confirm.await?.is_accepted(), "the broker rejected a message");
                Ok(1)
            };
            recorder.repeat(send).await
        });
    }
    recorder.join(callers).await
}

/// The callers share one prefetching link. Each receives and accepts one message at a time.
async fn run_receivers(
    case: Case,
    direct: &mut DirectClient,
    queue: &Terminus,
    recorder: &Rc<Recorder>,
) -> Result<()> {
    let receiver = Rc::new(Mutex::new(direct.attach_receiver(queue).await?));
    let mut callers = JoinSet::new();
    for _ in 0..case.callers {
        let receiver = receiver.clone();
        let recorder = recorder.clone();
        callers.spawn_local(async move {
            let receive_and_ack = async || {
                let mut receiver = receiver.lock().await;
                let delivery = receiver.recv::<Body<Value>>().await?;
                receiver.accept(&delivery).await?;
                Ok(1)
            };
            recorder.repeat(receive_and_ack).await
        });
    }
    recorder.join(callers).await
}

/// The callers share one reply queue, and use their index as the correlation id.
struct Requester {
    sender: Mutex<Sender>,
    pending_requests: RefCell<HashMap<MessageId, oneshot::Sender<()>>>,
}

async fn run_requesters(
    case: Case,
    direct: &mut DirectClient,
    queue: &Terminus,
    reply_source: &Terminus,
    recorder: &Rc<Recorder>,
) -> Result<()> {
    let mut replies = direct.attach_receiver(reply_source).await?;
    let reply_to = replies
        .source()
        .as_ref()
        .and_then(|source| source.address.clone());
    let requester = Rc::new(Requester {
        sender: Mutex::new(direct.attach_sender(queue).await?),
        pending_requests: RefCell::default(),
    });
    let mut callers = JoinSet::new();
    for index in 0..case.callers {
        let requester = requester.clone();
        let recorder = recorder.clone();
        let id = MessageId::from(index.to_string());
        let mut request = create_durable_message(case);
        request.message.properties = Some(Properties {
            correlation_id: Some(id.clone()),
            reply_to: reply_to.clone(),
            ..Properties::default()
        });
        callers.spawn_local(async move {
            let send_request = async || {
                let (reply_sender, response) = oneshot::channel();
                requester
                    .pending_requests
                    .borrow_mut()
                    .insert(id.clone(), reply_sender);
                let confirm = requester.sender.lock().await.send_batchable_ref(&request).await?;
                ensure!(confirm.await?.is_accepted(), "the broker rejected a request");
                response.await?;
                Ok(1)
            };
            recorder.repeat(send_request).await
        });
    }
    tokio::select! {
        result = recorder.join(callers) => result,
        result = dispatch_replies(&mut replies, &requester) => result,
    }
}

async fn dispatch_replies(replies: &mut Receiver, requester: &Requester) -> Result<()> {
    loop {
        for reply in receive_available(replies).await? {
            let id = reply
                .into_message()
                .properties
                .and_then(|properties| properties.correlation_id);
            let caller = id.and_then(|id| requester.pending_requests.borrow_mut().remove(&id));
            caller
                .and_then(|caller| caller.send(()).ok())
                .context("a reply matches no pending request")?;
        }
    }
}

async fn run_on_dedicated_session(
    case: Case,
    mut direct: DirectClient,
    queue: Terminus,
    recorder: Rc<Recorder>,
) -> Result<()> {
    if case.operation == Operation::Browse {
        recorder
            .repeat(async || browse_batch(&mut direct, &queue).await)
            .await?;
    } else {
        let mut sender = direct.attach_sender(&queue).await?;
        let message = create_durable_message(case);
        let controller = Controller::attach(&mut direct.session, "transactions").await?;
        recorder
            .repeat(async || run_transaction(&controller, &mut sender, &message).await)
            .await?;
    }
    direct.close().await
}

async fn run_transaction(
    controller: &Controller,
    sender: &mut Sender,
    message: &Sendable<Data>,
) -> Result<u64> {
    let transaction = Transaction::declare(controller, None).await?;
    let mut outcomes = Vec::new();
    for _ in 0..BATCH_SIZE {
        outcomes.push(transaction.post_batchable_ref(sender, message).await?);
    }
    for outcome in outcomes {
        ensure!(outcome.await?.is_accepted(), "the broker rejected a message");
    }
    transaction.commit().await?;
    Ok(BATCH_SIZE)
}

async fn browse_batch(direct: &mut DirectClient, queue: &Terminus) -> Result<u64> {
    let source = Source {
        distribution_mode: Some(DistributionMode::Copy),
        ..build_source(queue)
    };
    let mut browser = direct.attach_receiver_with(source, CreditMode::Manual).await?;
    browser.set_credit(BATCH_SIZE as u32).await?;
    for _ in 0..BATCH_SIZE {
        browser.recv::<Body<Value>>().await?;
    }
    browser.close().await?;
    Ok(BATCH_SIZE)
}
