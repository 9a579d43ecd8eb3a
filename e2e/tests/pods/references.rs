//! The warnings that kubectl prints for a name that does not exist.

use anyhow::Result;
use e2e::harness::wait_until;
use serde_json::json;

use crate::app::{build_pod, build_workload};
use crate::control_plane::{ControlPlane, build_mailer_manifests, build_resource};

const DRY_RUN: &str = "--dry-run=server";

pub async fn misspelled_queue_in_live_endpoint_is_applied_with_warning() -> Result<()> {
    let plane = ControlPlane::get_with_operator().await?;
    let namespace = plane.create_namespace().await?;
    assert_eq!(
        plane.apply(&namespace, "", &build_mailer_manifests()).await?,
        [""; 0]
    );
    plane
        .wait_for_reason(&namespace, "endpoints", "mailer", "Ready")
        .await?;

    let edited = [build_resource("Endpoint", "mailer", "send: [{queue: emials}]")];
    let expected = format!(
        r#"spec.send[0]: there is no Queue "emials" in namespace "{namespace}"; did you mean "emails"?"#
    );
    for flags in [DRY_RUN, ""] {
        assert_eq!(
            plane.apply(&namespace, flags, &edited).await?,
            [&*expected],
            "{flags}"
        );
    }
    plane
        .wait_for_reason(&namespace, "endpoints", "mailer", "NotFound")
        .await?;
    Ok(())
}

pub async fn every_kind_of_reference_is_checked() -> Result<()> {
    let plane = ControlPlane::get_with_operator().await?;
    let namespace = plane.create_namespace().await?;
    let mut manifests = build_mailer_manifests();
    manifests.push(build_resource("Topic", "news", "brokerRef: {name: main}"));
    plane.apply(&namespace, "", &manifests).await?;

    let endpoint = "send: [{queue: emails}, {topic: nwes}, {queue: news}], request: [{queue: email}], \
        receive: [{queue: shipping}, {queue: emails, reply: {queues: [emails, emials]}}], \
        credentials: [{brokerRef: {name: mian}, secretRef: {name: logon}}]";
    let misspelled = [
        build_resource(
            "Broker",
            "b",
            "type: AMQP, urls: ['amqp://localhost'], clientSecretRef: {name: logn}",
        ),
        build_resource(
            "Queue",
            "q",
            "brokerRef: {name: mani}, deadLetterQueue: emals, bindings: [{topic: news}, {topic: new}]",
        ),
        build_resource(
            "Topic",
            "t",
            "brokerRef: {name: main}, deadLetterQueue: emailz, bindings: [{topic: emails}]",
        ),
        build_resource("Endpoint", "e", endpoint),
        build_workload("Deployment", build_pod("web", "mialer", "true")),
    ];
    let warnings = plane.apply(&namespace, DRY_RUN, &misspelled).await?;
    let in_namespace = format!(" in namespace {namespace:?}");
    assert_eq!(
        Vec::from_iter(warnings.iter().map(|warning| warning.replace(&in_namespace, ""))),
        [
            r#"spec: there is no Secret "logn""#,
            r#"spec.brokerRef: there is no Broker "mani"; did you mean "main"?"#,
            r#"spec.deadLetterQueue: there is no Queue "emals"; did you mean "emails"?"#,
            r#"spec.bindings[1]: there is no Topic "new"; did you mean "news"?"#,
            r#"spec.deadLetterQueue: there is no Queue "emailz"; did you mean "emails"?"#,
            r#"spec.bindings[0]: there is no Topic "emails"; "emails" is a Queue"#,
            r#"spec.send[1]: there is no Topic "nwes"; did you mean "news"?"#,
            r#"spec.send[2]: there is no Queue "news"; "news" is a Topic"#,
            r#"spec.request[0]: there is no Queue "email"; did you mean "emails"?"#,
            r#"spec.receive[0]: there is no Queue "shipping""#,
            r#"spec.credentials[0].brokerRef: there is no Broker "mian"; did you mean "main"?"#,
            r#"spec.credentials[0].secretRef: there is no Secret "logon""#,
            r#"spec.receive[1].reply.queues: there is no queue "emials" under send; did you mean "emails"?"#,
            r#"label queueside.dev/endpoint: there is no Endpoint "mialer"; pods wait until it is ready; did you mean "mailer"?"#,
        ]
    );
    Ok(())
}

pub async fn warning_reveals_only_names_that_other_namespace_shares() -> Result<()> {
    let plane = ControlPlane::get_with_operator().await?;
    let owner = plane.create_namespace().await?;
    let guest = plane.create_namespace().await?;
    let build_broker = |name, tenant: &str| {
        let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": tenant}});
        let spec = json!({"type": "AMQP", "urls": ["amqp://localhost"], "tenants": [{"namespaceSelector": selector}]});
        build_resource("Broker", name, spec)
    };
    let build_destination = |kind, name, namespace: &str, verb: &str| {
        let spec =
            json!({"brokerRef": {"name": "shared"}, "allow": [{"namespace": namespace, "verbs": [verb]}]});
        build_resource(kind, name, spec)
    };
    let owned = [
        build_broker("shared", &guest),
        build_broker("private", "another"),
        build_destination("Queue", "invoices", &guest, "send"),
        build_destination("Queue", "salaries", "another", "send"),
        build_destination("Topic", "events", &guest, "bind"),
        build_destination("Topic", "layoffs", "another", "bind"),
    ];
    plane.apply(&owner, "", &owned).await?;

    let get_warnings = async |kind: &str, spec: &str| {
        let manifest = build_resource(
            kind,
            "sample",
            spec.replace("OWNER", &format!("namespace: {owner}")),
        );
        let warnings = plane.apply(&guest, DRY_RUN, &[manifest]).await?;
        let replace_names = |warning: &String| warning.replace(&owner, "owner").replace(&guest, "guest");
        anyhow::Ok(Vec::from_iter(warnings.iter().map(replace_names)))
    };
    let entries = "send: [{queue: invoices, OWNER}, {queue: invoice, OWNER}, {queue: salaries, OWNER}, \
        {queue: salaris, OWNER}, {queue: layoffs, OWNER}], receive: [{queue: invoices, OWNER}]";
    let format_warning = |field: &str, object: &str, verb: &str, suggestion: &str| {
        format!(
            r#"spec.{field}: there is no {object} in namespace "owner" whose allow grants {verb} to namespace "guest"{suggestion}"#
        )
    };
    assert_eq!(
        get_warnings("Endpoint", entries).await?,
        [
            format_warning(
                "send[1]",
                r#"Queue "invoice""#,
                "send",
                r#"; did you mean "invoices"?"#
            ),
            format_warning("send[2]", r#"Queue "salaries""#, "send", ""),
            format_warning("send[3]", r#"Queue "salaris""#, "send", ""),
            format_warning("send[4]", r#"Queue "layoffs""#, "send", ""),
            format_warning("receive[0]", r#"Queue "invoices""#, "receive", ""),
        ]
    );
    let bindings = "brokerRef: {name: shared, OWNER}, bindings: [{topic: events, OWNER}, {topic: event, OWNER}, {topic: layoff, OWNER}]";
    assert_eq!(
        get_warnings("Queue", bindings).await?,
        [
            format_warning(
                "bindings[1]",
                r#"Topic "event""#,
                "bind",
                r#"; did you mean "events"?"#
            ),
            format_warning("bindings[2]", r#"Topic "layoff""#, "bind", ""),
        ]
    );
    for (name, suggestion) in [
        ("shard", r#"; did you mean "shared"?"#),
        ("private", ""),
        ("privat", ""),
    ] {
        assert_eq!(
            get_warnings("Queue", &format!("brokerRef: {{name: {name}, OWNER}}")).await?,
            [format!(
                r#"spec.brokerRef: there is no Broker "{name}" in namespace "owner" whose tenants include namespace "guest"{suggestion}"#
            )]
        );
    }
    Ok(())
}

pub async fn resources_and_workloads_are_applied_while_webhook_is_down() -> Result<()> {
    let plane = ControlPlane::get_without_operator().await?;
    // The rejection of a pod shows that the API server calls the webhooks, and that they are down.
    let admit_pod = async || {
        Ok(format!(
            "{:?}",
            plane
                .admit_pod("default", &build_pod("web", "mailer", "true"))
                .await
        ))
    };
    wait_until(admit_pod, |result| result.contains("failed calling webhook")).await?;

    let mut manifests = build_mailer_manifests();
    manifests.push(build_resource("Topic", "news", "brokerRef: {name: missing}"));
    manifests.push(build_workload("Deployment", build_pod("web", "mailer", "true")));
    assert_eq!(plane.apply("default", "", &manifests).await?, [""; 0]);
    plane.get_resource("default", "topics", "news").await?;
    Ok(())
}
