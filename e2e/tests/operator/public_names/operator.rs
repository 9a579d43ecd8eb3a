//! Makes a running operator report its status reasons, Event reasons and metrics, and collects the reasons.

use e2e::fixtures::allocate_port;

use super::Names;
use super::schemas::to_text;
use crate::prelude::*;

/// Applies resources that end with each status reason, and causes each Event that is not named after one.
pub async fn provoke_reasons(context: &OperatorTestContext) -> Result<()> {
    // The injector's and the leader election's metrics exist only with these flags.
    let webhook_address = format!("127.0.0.1:{}", allocate_port()?);
    let name = &context.installation;
    let injector_flags = [
        "--webhook-listen",
        &webhook_address,
        "--webhook-name",
        name,
        "--sidecar-image",
        "unused",
    ];
    context
        .restart_operator(&[&injector_flags[..], &["--lease", name]].concat())
        .await?;
    provoke_spec_errors(context).await?;
    provoke_broker_errors(context).await?;
    provoke_events(context).await?;
    context.wait_for_resyncs().await
}

async fn provoke_spec_errors(context: &OperatorTestContext) -> Result<()> {
    let shop = &context.shop;
    shop.apply_queue("orders", "").await?.wait_until_ready().await?;
    shop.apply_queue("conflict", json!({"name": shop.get_name_on_broker("orders")}))
        .await?;
    shop.apply_queue("not-found", "deadLetterQueue: missing").await?;
    shop.apply_queue(
        "not-permitted",
        json!({"name": context.billing.get_name_on_broker("orders")}),
    )
    .await?;
    shop.apply_queue("unsupported", "native: {dead-letter-routing-key: orders}")
        .await?;
    shop.apply_queue("invalid-a", "deadLetterQueue: invalid-b")
        .await?;
    shop.apply_queue("invalid-b", "deadLetterQueue: invalid-a")
        .await?;

    let immutable = shop
        .apply_queue("immutable", "")
        .await?
        .wait_until_ready()
        .await?;
    immutable.replace_spec("singleActiveConsumer: true").await?;

    let in_use = shop.apply_queue("in-use", "deletionPolicy: Delete").await?;
    shop.apply_ready_endpoint("user", "send: [{queue: in-use}]")
        .await?;
    in_use.begin_deletion().await
}

async fn provoke_broker_errors(context: &OperatorTestContext) -> Result<()> {
    let platform = &context.platform;
    let refused_spec =
        json!({"name": platform.get_name_on_broker("refused"), "native": {"consumer-timeout": "many"}});
    platform.apply_queue("refused", refused_spec).await?;
    platform
        .apply_endpoint("waiting", "send: [{queue: refused}]")
        .await?;

    let mut manifests = context.broker.build_manifests(&platform.name, "unreachable")?;
    manifests[0]["spec"]["management"]["urls"] = json!([format!("http://127.0.0.1:{}", allocate_port()?)]);
    platform.apply_all(&manifests).await?;
    Ok(())
}

async fn provoke_events(context: &OperatorTestContext) -> Result<()> {
    let shop = &context.shop;
    let topic = shop.apply_topic("news", "").await?;
    let subscriber = shop
        .apply_ready_endpoint("subscriber", "receive: [{topic: news}]")
        .await?;
    topic
        .annotate(
            "queueside.dev/delete-subscriptions",
            &format!("{}/subscriber", shop.name),
        )
        .await?;
    subscriber.annotate("queueside.dev/rotate", "1").await?;

    // The operator does not rotate credentials that it did not create.
    shop.apply_secret("own", json!(context.broker.admin_credentials()))
        .await?;
    let broker_ref = json!({"name": "main", "namespace": context.platform.name});
    let credentials = json!([{"brokerRef": broker_ref, "secretRef": {"name": "own"}}]);
    let spec = json!({"send": [{"queue": "orders"}], "credentials": credentials});
    let with_own_credentials = shop.apply_ready_endpoint("own-credentials", spec).await?;
    with_own_credentials.annotate("queueside.dev/rotate", "1").await?;

    shop.apply_queue("drifting", "").await?.wait_until_ready().await?;
    context
        .broker
        .delete_queue(&shop.get_name_on_broker("drifting"))
        .await
}

/// Collects the condition types, and the reasons of the conditions and Events, in the test's namespaces.
pub async fn collect_reasons(context: &OperatorTestContext) -> Result<Names> {
    let mut names = Names::new();
    for namespace in [&context.platform, &context.shop] {
        for kind in ["Broker", "Queue", "Topic", "Endpoint"] {
            for object in namespace.list_objects(kind).await? {
                for condition in iter_array(&object["status"]["conditions"]) {
                    names.insert(format!("condition {}", to_text(&condition["type"])));
                    names.insert(format!("reason {}", to_text(&condition["reason"])));
                }
            }
        }
        let event_reasons = namespace
            .list_events()
            .await?
            .into_iter()
            .filter_map(|event| event.reason);
        names.extend(event_reasons.map(|reason| format!("reason {reason}")));
    }
    Ok(names)
}
