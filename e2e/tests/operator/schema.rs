//! The CRDs on a real API server: it rejects the same specs as `queueside-operator apply`, and changes to immutable
//! fields.

use queueside_crds::manifests::Manifests;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[Classic],
        test_cases![
            api_server_and_manifest_files_reject_same_specs,
            change_to_immutable_field_is_rejected_by_api_server,
            longest_lists_are_accepted_and_duplicate_name_is_reported,
            kubectl_explains_fields_and_lists_all_kinds_by_category,
        ],
    );
}

const RABBIT: &str = "type: RabbitMQ, urls: ['amqp://mq']";

/// Each case has a kind, a spec and the invalid field, which is empty if the spec is valid.
const CASES: &[(&str, &str, &str)] = &[
    (
        "Broker",
        "RABBIT, virtualHost: shop, tenants: [{namespaceSelector: {}, namePrefix: 'x.{namespace}_'}]",
        "",
    ),
    (
        "Broker",
        "type: AMQP, urls: ['amqps://mq:5671'], features: [Selectors], amqp: {queueAddress: 'q/{name}'}",
        "",
    ),
    ("Broker", "type: Kafka, urls: ['amqp://mq']", "type"),
    ("Broker", "type: RabbitMQ, urls: []", "urls"),
    (
        "Broker",
        "type: RabbitMQ, urls: ['amqp://user:password@mq']",
        "urls",
    ),
    (
        "Broker",
        "type: Artemis, urls: ['amqp://mq'], virtualHost: shop",
        "virtualHost",
    ),
    (
        "Broker",
        "type: AMQP, urls: ['amqp://mq'], management: {urls: ['http://mq'], secretRef: {name: a}}",
        "management",
    ),
    ("Broker", "RABBIT, tls: {secretRef: {name: ca}}", "tls"),
    ("Broker", "RABBIT, features: [Browse]", "features"),
    (
        "Broker",
        "RABBIT, clientSecretRef: {name: a, namespace: other}",
        "namespace",
    ),
    (
        "Broker",
        "RABBIT, tenants: [{namespaceSelector: {}, namePrefix: '{namespace}-'}]",
        "namePrefix",
    ),
    (
        "Queue",
        "maxBytes: 1.5Gi, messageTTL: 1h30m, native: {anything: [1]}",
        "",
    ),
    ("Queue", "maxBytes: 4096", ""),
    ("Queue", "maxBytes: 1GB", "maxBytes"),
    ("Queue", "maxMessages: 0", "maxMessages"),
    ("Queue", "maxMesages: 1", "maxMesages"),
    ("Queue", "messageTTL: 7d", ""),
    ("Queue", "messageTTL: 1d12h", ""),
    ("Queue", "messageTTL: 0d", "messageTTL"),
    ("Queue", "messageTTL: ''", "1h30m or 7d"),
    ("Queue", "messageTTL: 1w", "1h30m or 7d"),
    ("Queue", "messageTTL: 12h1d", "1h30m or 7d"),
    (
        "Broker",
        "RABBIT, tenants: [{namespaceSelector: {}, queueLimits: {messageTTL: 30d}}]",
        "",
    ),
    (
        "Endpoint",
        "request: [{queue: a, timeout: 1d}], pool: {idleTimeout: 1d, acquireTimeout: 1d}, \
         receive: [{queue: a, retry: {initial: 1d, max: 24h}, push: {url: 'http://localhost/', timeout: 1d}}]",
        "",
    ),
    (
        "Endpoint",
        "receive: [{queue: a, retry: {initial: 1d1ms, max: 24h}}]",
        "initial",
    ),
    (
        "Endpoint",
        "receive: [{queue: a, retry: {initial: 49h, max: 2d}}]",
        "initial",
    ),
    (
        "Endpoint",
        "secretTemplate: {labels: {example.com/team: Shop_1, a: ''}, annotations: {note: 'a b'}}",
        "",
    ),
    (
        "Endpoint",
        "secretTemplate: {labels: {team: 'a b'}}",
        "secretTemplate.labels",
    ),
    (
        "Endpoint",
        "secretTemplate: {labels: {a/b/c: d}}",
        "secretTemplate.labels",
    ),
    (
        "Endpoint",
        "secretTemplate: {annotations: {'a b': c}}",
        "secretTemplate.annotations",
    ),
    (
        "Endpoint",
        "secretTemplate: {annotations: {queueside.dev/rotation: a}}",
        "secretTemplate.annotations",
    ),
    ("Queue", "messageTTL: 0s", "messageTTL"),
    ("Queue", "name: orders.dlq", ""),
    ("Topic", "name: orders.dlq", "name"),
    ("Queue", "queueType: Classic, address: intake", ""),
    ("Queue", "queueType: Stream", "queueType"),
    ("Queue", "address: _qs.p.news", "address"),
    ("Topic", "queueType: Classic", "queueType"),
    ("Topic", "address: intake", "address"),
    (
        "Queue",
        "bindings: [{topic: a, namespace: b, subjects: [c, ''], selector: 'd = 1'}]",
        "",
    ),
    ("Queue", "bindings: [{subjects: [a]}]", "topic"),
    ("Queue", "bindings: [{topic: a, selector: ''}]", "selector"),
    ("Topic", "routing: Direct, bindings: [{topic: A}]", "topic"),
    (
        "Topic",
        "routing: Fanout, allow: [{namespace: a, verbs: [send, request, receive, bind]}]",
        "",
    ),
    (
        "Endpoint",
        "receive: [{topic: a, subscription: {subjects: ['']}}]",
        "",
    ),
    ("Queue", "name: _qs.q.orders", "name"),
    ("Queue", "routing: Subject", "routing"),
    ("Queue", "deadLetterQueue: sample", "deadLetterQueue"),
    (
        "Queue",
        "deadLetterQueue: failed, deadLettering: Never",
        "deadLetterQueue",
    ),
    ("Queue", "allow: [{namespace: '*', verbs: [send]}]", "namespace"),
    ("Topic", "routing: Subject, deadLetterQueue: sample", ""),
    ("Endpoint", "", ""),
    (
        "Endpoint",
        "send: [{queue: a}, {topic: a, as: b}], receive: [{queue: a, push: {url: 'unix:/app.sock:/in'}}]",
        "",
    ),
    ("Endpoint", "send: [{queue: a, topic: a}]", "send[0]"),
    ("Endpoint", "send: [{queue: a}, {topic: a}]", "send"),
    ("Endpoint", "send: [{queue: a, as: a/b}]", "as"),
    ("Endpoint", "request: [{queue: a, timeout: 0s}]", "timeout"),
    (
        "Endpoint",
        "receive: [{queue: a, subscription: {}}]",
        "subscription",
    ),
    ("Endpoint", "receive: [{queue: a, noLocal: true}]", "noLocal"),
    ("Endpoint", "receive: [{queue: a, lease: 0s}]", "lease"),
    ("Endpoint", "receive: [{queue: a, lease: 13h}]", "lease"),
    (
        "Endpoint",
        "receive: [{queue: a, lease: 12h, retry: {ordered: false}, push: {url: 'unix:/a', format: Json, headers: {Host: a}}}]",
        "",
    ),
    (
        "Endpoint",
        "receive: [{queue: a, push: {url: 'unix:/a', format: Xml}}]",
        "format",
    ),
    (
        "Endpoint",
        "receive: [{queue: a, push: {url: 'unix:/a', headers: {X-Tenant: é}}}]",
        "headers",
    ),
    (
        "Endpoint",
        "receive: [{topic: a, subscription: {mode: PerPod, name: b}}]",
        "mode",
    ),
    (
        "Endpoint",
        "receive: [{topic: a, subscription: {subjects: ['eu*']}}]",
        "subjects",
    ),
    (
        "Endpoint",
        "receive: [{queue: a, retry: {initial: 2m, max: 1m}}]",
        "initial",
    ),
    (
        "Endpoint",
        "receive: [{queue: a, push: {url: 'http://example.test/in'}}]",
        "url",
    ),
    (
        "Endpoint",
        "receive: [{queue: a, push: {url: 'http://localhost/', concurrency: {min: 2}}}]",
        "min",
    ),
    ("Endpoint", "pool: {sessions: {size: 9, max: 8}}", "size"),
];

async fn api_server_and_manifest_files_reject_same_specs(context: &OperatorTestContext) -> Result<()> {
    for (kind, spec, field) in CASES {
        let manifest = context
            .shop
            .build_manifest(kind, "sample", spec.replace("RABBIT", RABBIT));
        let server_result = context
            .shop
            .dry_run(&manifest)
            .await
            .map_err(|error| error.to_string());
        let file_result = Manifests::default()
            .add("file", &manifest.to_string())
            .map_err(|error| error.to_string());
        for result in [server_result, file_result] {
            let is_expected = result.as_ref().err().map_or(field.is_empty(), |reason| {
                !field.is_empty() && reason.contains(field)
            });
            assert!(is_expected, "{kind} {spec}: {result:?}");
        }
    }
    let long_name = context.shop.build_manifest("Endpoint", &"a".repeat(64), "");
    assert_contains_all(
        context
            .shop
            .dry_run(&long_name)
            .await
            .err()
            .context("a 64-character name was accepted")?
            .to_string(),
        &["63"],
    );
    Ok(())
}

async fn longest_lists_are_accepted_and_duplicate_name_is_reported(
    context: &OperatorTestContext,
) -> Result<()> {
    context.shop.apply_queue("orders", "").await?;
    let app = context.shop.get_resource("Endpoint", "app");
    let entry = |number| json!({"queue": "orders", "as": format!("{number:0>60}")});
    for count in [64, 256] {
        let entries = Vec::from_iter((0..count).map(entry));
        app.replace_spec(json!({"send": entries, "request": entries, "receive": entries}))
            .await?
            .wait_until_ready()
            .await?;
        assert_eq!(app.read_config().await?.send.len(), count);
    }
    app.replace_spec(json!({"send": Vec::from_iter((0..100).chain([7]).map(entry))}))
        .await?;
    assert_contains_all(
        app.wait_for_reason("Invalid").await?,
        &["spec.send[100]", "two entries with the same name"],
    );
    Ok(())
}

async fn change_to_immutable_field_is_rejected_by_api_server(context: &OperatorTestContext) -> Result<()> {
    let queue = context.shop.apply_queue("orders", "").await?;
    let topic = context.shop.apply_topic("news", "").await?;
    let broker = context
        .platform
        .apply(&context.platform.build_manifest("Broker", "other", RABBIT))
        .await?;
    for (resource, change, field) in [
        (&queue, "name: another", "spec.name"),
        (&queue, "brokerRef: {name: other}", "spec.brokerRef"),
        (&queue, "queueType: Classic", "spec.queueType"),
        (&queue, "address: intake", "spec.address"),
        (&topic, "routing: Subject", "spec.routing"),
        (&broker, "type: Artemis", "spec.type"),
        (&broker, "virtualHost: shop", "spec.virtualHost"),
    ] {
        let error = resource
            .merge_patch(format!("spec: {{{change}}}"))
            .await
            .err()
            .context(change)?;
        assert_contains_all(error.to_string(), &[field, "cannot be changed"]);
    }
    Ok(())
}

async fn kubectl_explains_fields_and_lists_all_kinds_by_category(
    context: &OperatorTestContext,
) -> Result<()> {
    let explained = wait_until(
        || context.kubectl().run(&["explain", "qse.spec.receive.push"]),
        |_| true,
    )
    .await?;
    assert_contains_all(explained, &["concurrency", "The number of concurrent requests"]);
    context
        .platform
        .apply_queue(
            "orders",
            json!({"name": context.shop.get_name_on_broker("orders")}),
        )
        .await?;
    let listed = context
        .kubectl()
        .run(&["get", "queueside", "--namespace", &context.platform.name])
        .await?;
    assert_contains_all(
        listed,
        &["broker.queueside.dev/main", "queue.queueside.dev/orders"],
    );
    Ok(())
}
