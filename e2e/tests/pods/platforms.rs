//! What AKS, EKS and OpenShift do differently, reproduced on an ordinary API server.

use anyhow::{Context, Result};
use e2e::harness::{wait_until, wait_until_equal};
use serde_json::{Value, json};

use crate::app::build_pod;
use crate::chart::render;
use crate::control_plane::{ControlPlane, HELM_UPGRADE, build_mailer_manifests};
use crate::installation::WEBHOOK_PATH;

/// AKS's admissions enforcer adds an expression to the `namespaceSelector` of every webhook, and so owns that field.
pub async fn upgrade_changes_watched_namespaces_after_aks_has_edited_selectors() -> Result<()> {
    let plane = ControlPlane::get_without_operator().await?;
    let mut configuration = plane.send_request("GET", WEBHOOK_PATH, &Value::Null).await?;
    for webhook in configuration["webhooks"].as_array_mut().context("no webhooks")? {
        let expressions = &mut webhook["namespaceSelector"]["matchExpressions"];
        let mut list = expressions.as_array().cloned().unwrap_or_default();
        list.push(json!({"key": "kubernetes.azure.com/managedby", "operator": "NotIn", "values": ["aks"]}));
        *expressions = list.into();
    }
    plane
        .send_request(
            "PUT",
            &format!("{WEBHOOK_PATH}?fieldManager=admissionsenforcer"),
            &configuration,
        )
        .await?;
    let added = plane.create_namespace().await?;
    let unwatched = plane.create_namespace().await?;

    plane
        .run_shell(&format!(
            "{HELM_UPGRADE} --set 'watchNamespaces={{default,{added}}}'"
        ))
        .await?;

    // No operator runs, so a pod is rejected exactly if the webhook applies to it.
    let pod = build_pod("web", "shop", "true");
    let admit_pod = async || Ok(format!("{:?}", plane.admit_pod(&added, &pod).await));
    wait_until(admit_pod, |result| result.contains("failed calling webhook")).await?;
    plane.admit_pod(&unwatched, &pod).await?;
    Ok(())
}

/// The API server has OpenShift's admission plugin OwnerReferencesPermissionEnforcement.
pub async fn restored_secret_gets_new_endpoint_as_owner() -> Result<()> {
    let plane = ControlPlane::get_with_operator().await?;
    let original = plane.create_namespace().await?;
    let restored = plane.create_namespace().await?;
    let format_path = |namespace: &str, name: &str| format!("/api/v1/namespaces/{namespace}/secrets{name}");
    let get_secret = async |namespace| {
        plane
            .send_request("GET", &format_path(namespace, "/queueside-mailer"), &Value::Null)
            .await
    };
    plane.apply(&original, "", &build_mailer_manifests()).await?;
    plane
        .wait_for_reason(&original, "endpoints", "mailer", "Ready")
        .await?;
    let mut backup = get_secret(&original).await?;
    backup["metadata"] = json!({"name": "queueside-mailer", "labels": backup["metadata"]["labels"]});

    plane
        .send_request("POST", &format_path(&restored, ""), &backup)
        .await?;
    plane.apply(&restored, "", &build_mailer_manifests()).await?;

    let mut endpoint = plane
        .wait_for_reason(&restored, "endpoints", "mailer", "Ready")
        .await?;
    let get_owner = async || Ok(get_secret(&restored).await?["metadata"]["ownerReferences"][0]["uid"].take());
    wait_until_equal(endpoint["metadata"]["uid"].take(), get_owner).await?;
    Ok(())
}

/// With an overlay network, EKS's control plane reaches only the nodes' addresses, where the kubelet has port 10250.
pub async fn host_network_operator_avoids_kubelet_port_and_rolls_out_without_spare_node() -> Result<()> {
    let flags = "--set operator.hostNetwork=true,operator.adminPort=18080";
    let deployment = render(flags, "Deployment").await?.remove(0);
    let plane = ControlPlane::get_without_operator().await?;
    let path = "/apis/apps/v1/namespaces/queueside/deployments?dryRun=All";
    let mut copy = deployment.clone();
    copy["metadata"]["name"] = "copy".into();
    let spec = plane.send_request("POST", path, &copy).await?["spec"].take();

    let pod = &spec["template"]["spec"];
    assert_eq!(
        json!([pod["hostNetwork"], pod["dnsPolicy"]]),
        json!([true, "ClusterFirstWithHostNet"])
    );
    assert_eq!(
        spec["strategy"]["rollingUpdate"],
        json!({"maxSurge": 0, "maxUnavailable": 1})
    );
    let container = &pod["containers"][0];
    for (index, flag, port) in [(0, "admin", 18080), (1, "webhook", 9443)] {
        assert_eq!(container["ports"][index]["containerPort"], port);
        assert!(
            container["args"]
                .to_string()
                .contains(&format!("--{flag}-listen=0.0.0.0:{port}"))
        );
    }
    Ok(())
}
