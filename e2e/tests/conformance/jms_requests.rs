//! Request-reply in both directions between the sidecar and services that use the broker's own client.

use e2e::fixtures::{CorrelationConvention, JmsBody, JmsMessage, PikaClient, PikaMessage};

use crate::jms_messages::{JMS_BROKERS, get_jms_queue};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        JMS_BROKERS,
        test_cases![
            spring_listener_replies_under_both_correlation_conventions,
            jms_template_receives_reply_under_both_correlation_conventions,
            jms_requester_receives_reply_on_named_queue,
            late_jms_reply_fails_and_creates_no_queue,
        ],
    );
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![
            pika_and_sidecar_share_queue_and_topic,
            pika_replies_under_both_correlation_conventions,
            pika_receives_reply_under_both_correlation_conventions,
        ],
    );
}

const CONVENTIONS: [CorrelationConvention; 2] = [
    CorrelationConvention::MessageId,
    CorrelationConvention::CorrelationId,
];

fn send_text_request(app: &Api, text: &str) -> ApiRequest {
    app.send_request("pricing", text.to_owned())
        .header("content-type", "text/plain")
}

/// Starts the Endpoint `app`, which replies to each request on `pricing` with its text in upper case.
async fn start_uppercase_responder(context: &TestContext, reply: Value) -> Result<(Sidecar, Handler)> {
    let handler = Handler::start(|request| {
        HandlerResponse::ok()
            .header("content-type", "text/plain")
            .body(request.message.text().to_uppercase())
    })?;
    let receive = json!({"queue": "pricing", "reply": reply, "push": {"url": handler.url()}});
    Ok((
        context
            .declare_app(json!({"send": [{"queue": "replies"}], "receive": [receive]}))
            .await?,
        handler,
    ))
}

async fn spring_listener_replies_under_both_correlation_conventions(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("request: [{queue: pricing}], pool: {replyQueues: {size: 2, max: 2}}")
        .await?;
    for convention in CONVENTIONS {
        let java = context.broker.connect_jms_client().await?;
        java.start_responder(&get_jms_queue(&context, "pricing"), convention)
            .await?;
        // There are more requests than reply queues, so replies must be matched by id.
        for number in 0..8 {
            // The correlation id differs from the message id, so that the two conventions are distinguishable.
            // It is unique, because reusing an id retires the reply queue.
            let request = send_text_request(&app, &format!("é{number}"))
                .header("queueside-correlation-id", format!("{convention:?}-{number}"));
            assert_eq!(
                request.expect_status(200).await?.text(),
                format!("É{number}"),
                "{convention:?}"
            );
        }
        drop(java);
        context.assert_remaining_messages("pricing", 0).await?;
    }
    assert_eq!(app.get_metric("reply_queues_retired_total").await?, 0);
    Ok(())
}

async fn jms_template_receives_reply_under_both_correlation_conventions(context: TestContext) -> Result<()> {
    // Before 2.42, Artemis cannot grant access to temporary queues only.
    let can_grant = context.broker_kind() == BrokerKind::Classic || context.broker.uuid_namespace().is_some();
    let app = start_uppercase_responder(&context, json!({"to": "Temporary"})).await;
    if !can_grant {
        assert_contains_all(
            format!(
                "{:#}",
                app.err()
                    .context("the Endpoint was accepted without uuid-namespace")?
            ),
            &["uuid-namespace"],
        );
        return Ok(());
    }
    let _app = app?;
    let java = context.broker.connect_jms_client().await?;
    for correlation_id in [None, Some("order-17".to_owned())] {
        let request = JmsMessage {
            correlation_id: correlation_id.clone(),
            ..JmsMessage::from_text("é")
        };
        let (message_id, reply) = java
            .send_request(&get_jms_queue(&context, "pricing"), &request)
            .await?;
        assert_eq!(reply.body, JmsBody::Text("É".into()));
        assert_eq!(reply.correlation_id, correlation_id.or(Some(message_id)));
    }
    Ok(())
}

async fn jms_requester_receives_reply_on_named_queue(context: TestContext) -> Result<()> {
    let _app = start_uppercase_responder(&context, json!({"queues": ["replies"]})).await?;
    let java = context.broker.connect_jms_client().await?;
    let reply_queue = get_jms_queue(&context, "replies");
    let request = JmsMessage {
        reply_to: Some(reply_queue.clone()),
        ..JmsMessage::from_text("price")
    };
    let id = java.send(&get_jms_queue(&context, "pricing"), &request).await?;
    let reply = java
        .try_receive(
            &reply_queue,
            Some(&format!("JMSCorrelationID = '{id}'")),
            secs(60),
        )
        .await?;
    assert_eq!(
        reply.context("no reply matched")?.body,
        JmsBody::Text("PRICE".into())
    );
    Ok(())
}

async fn late_jms_reply_fails_and_creates_no_queue(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("request: [{queue: pricing}], pool: {replyQueues: {size: 1, max: 1}}")
        .await?;
    let java = context.broker.connect_jms_client().await?;
    let reply_queue = app
        .list_broker_reply_queues()
        .await?
        .pop()
        .context("no reply queue")?;
    send_text_request(&app, "slow")
        .query("timeout", "300ms")
        .expect_problem(504, "timeout")
        .await?;
    java.receive(&get_jms_queue(&context, "pricing")).await?;
    wait_until(
        || context.broker.list_queue_names(),
        |names| !names.contains(&reply_queue),
    )
    .await?;

    assert!(
        java.reply_to_last(CorrelationConvention::CorrelationId)
            .await
            .is_err()
    );
    let names = context.broker.list_queue_names().await?;
    assert!(
        !names
            .iter()
            .any(|name| *name == reply_queue || name.contains(&app.get_container_prefix().unwrap())),
        "{names:?}"
    );
    Ok(())
}

async fn pika_and_sidecar_share_queue_and_topic(context: TestContext) -> Result<()> {
    let app = context.declare_app("send: [{queue: out}], receive: [{queue: in}, {topic: news}]");
    let other_app = context.declare_endpoint("other", "receive: [{topic: news}]");
    let app = app.await?;
    let other_app = other_app.await?;
    let pika = PikaClient::connect(&context.broker).await?;

    app.send("out", "Grüße")
        .header("content-type", "text/plain")
        .expect_status(200)
        .await?;
    let actual = pika.receive(&context.get_name_on_broker("out")).await?;
    assert_eq!(actual.text.as_str(), "Grüße");
    assert_eq!(actual.content_type.as_deref(), Some("text/plain"));
    pika.send(
        "",
        &context.get_name_on_broker("in"),
        &PikaMessage::from_text("世界"),
    )
    .await?;
    assert_eq!(app.receive_and_ack("in").await?.text(), "世界");

    pika.send(
        &context.get_name_on_broker("news"),
        "",
        &PikaMessage::from_text("extra"),
    )
    .await?;
    for subscriber in [&app, &other_app] {
        assert_eq!(subscriber.receive_and_ack("news").await?.text(), "extra");
        subscriber.expect_no_message("news").await?;
    }
    Ok(())
}

async fn pika_replies_under_both_correlation_conventions(context: TestContext) -> Result<()> {
    let spec = "request: [{queue: pricing, replyAddress: Queue}], pool: {replyQueues: {size: 1, max: 1}}";
    let app = context.declare_app(spec).await?;
    let pika = PikaClient::connect(&context.broker).await?;
    for (number, convention) in CONVENTIONS.repeat(2).into_iter().enumerate() {
        let respond = async {
            let request = pika.receive(&context.get_name_on_broker("pricing")).await?;
            let by_message_id = convention == CorrelationConvention::MessageId;
            let correlation_id = if by_message_id {
                request.message_id
            } else {
                request.correlation_id
            };
            let reply = PikaMessage {
                correlation_id,
                ..PikaMessage::from_text(&request.text.to_uppercase())
            };
            pika.send("", &request.reply_to.context("no reply-to")?, &reply)
                .await
        };
        let api_request =
            send_text_request(&app, "é").header("queueside-correlation-id", format!("c{number}"));
        assert_eq!(
            tokio::try_join!(api_request.expect_status(200), respond)?
                .0
                .text(),
            "É",
            "{convention:?}"
        );
    }
    assert_eq!(app.get_metric("reply_queues_retired_total").await?, 0);
    Ok(())
}

async fn pika_receives_reply_under_both_correlation_conventions(context: TestContext) -> Result<()> {
    let _app = start_uppercase_responder(&context, json!({"to": "Anywhere"})).await?;
    let pika = PikaClient::connect(&context.broker).await?;
    let reply_queue = pika.declare_exclusive_queue().await?;
    for (correlation_id, expected) in [(None, "m1"), (Some("c1".to_owned()), "c1")] {
        let message_id = Some("m1".to_owned());
        let reply_to = Some(reply_queue.clone());
        let request = PikaMessage {
            message_id,
            correlation_id,
            reply_to,
            ..PikaMessage::from_text("é")
        };
        pika.send("", &context.get_name_on_broker("pricing"), &request)
            .await?;
        let reply = pika.receive(&reply_queue).await?;
        assert_eq!(reply.text.as_str(), "É");
        assert_eq!(reply.correlation_id.as_deref(), Some(expected));
    }
    Ok(())
}
