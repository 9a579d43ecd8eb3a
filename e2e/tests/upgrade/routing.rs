//! Sidecars of this release and of 0.1.0 use Direct and Fanout topics that this release's operator has provisioned.

use anyhow::{Context, Result};
use e2e::fixtures::Release::{Current, V0_1_0};
use e2e::fixtures::{BrokerKind, Test, TestBroker};
use e2e::harness::{TestContext, secs};

pub fn list_tests() -> impl Iterator<Item = Test> {
    [BrokerKind::RabbitMq, BrokerKind::Artemis]
        .into_iter()
        .map(|kind| {
            let name = format!("{kind}::sidecars_of_both_releases_use_direct_and_fanout_topics");
            Test::new(name, async move || {
                let context = TestContext::new(TestBroker::get_shared(kind).await?)?;
                run_scenario(&context)
                    .await
                    .with_context(|| context.format_logs())
            })
            .with_timeout(secs(600))
        })
}

async fn run_scenario(context: &TestContext) -> Result<()> {
    context.declare_topic("everything", "routing: Fanout");
    context.declare_topic("tasks", "routing: Direct, bindings: [{topic: everything}]");
    context.declare_queue("unlabelled", "bindings: [{topic: tasks, subjects: ['']}]");
    let _ = context.declare_app(
        "send: [{topic: everything}, {topic: tasks}], receive: [{topic: everything}, {queue: unlabelled}, \
         {topic: tasks, subscription: {subjects: [a/b.c]}}, \
         {topic: tasks, as: own-tasks, subscription: {mode: PerPod, subjects: [other]}}]",
    );
    for release in [Current, V0_1_0] {
        let program = release.get_binary_path("queueside-sidecar").await?;
        let app = context.build_sidecar("app").with_program(program).await?;
        for topic in ["tasks", "everything"] {
            for subject in ["a/b", "a/b.c", "a/b.c.d", "other"] {
                let request = app.send(topic, format!("{topic} {subject}"));
                request
                    .header("Queueside-Subject", subject)
                    .expect_status(200)
                    .await?;
            }
            app.send(topic, topic).expect_status(200).await?;
        }

        let everything = [
            "everything a/b",
            "everything a/b.c",
            "everything a/b.c.d",
            "everything other",
            "everything",
        ];
        for (source, expected_bodies) in [
            ("everything", &everything[..]),
            ("tasks", &["tasks a/b.c", "everything a/b.c"]),
            ("own-tasks", &["tasks other", "everything other"]),
            ("unlabelled", &["tasks", "everything"]),
        ] {
            for expected in expected_bodies {
                assert_eq!(app.receive_and_ack(source).await?.text(), *expected, "{source}");
            }
            app.expect_no_message(source).await?;
        }
        app.stop().await?;
    }
    Ok(())
}
