//! Which users the chart lets write Brokers. Uses an API server and its role aggregation, but no node.

use anyhow::Result;
use e2e::fixtures::{ApiServer, run_command};
use e2e::harness::wait_until_equal;
use e2e::node::Tools;

const WRITE_VERBS: [&str; 4] = ["create", "update", "patch", "delete"];

/// Returns the verbs among `WRITE_VERBS` that `user` may use on `resource` in the namespace `default`.
async fn list_write_verbs(api: &ApiServer, user: &str, resource: &str) -> Result<Vec<&'static str>> {
    let mut allowed_verbs = Vec::new();
    for verb in WRITE_VERBS {
        let review = serde_json::json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SubjectAccessReview",
            "spec": {
                "user": user,
                "resourceAttributes": {"namespace": "default", "group": "queueside.dev", "resource": resource, "verb": verb},
            },
        });
        let mut kubectl = api.kubectl().create_command();
        kubectl.args([
            "create",
            "--validate=false",
            "-f",
            "-",
            "-o",
            "jsonpath={.status.allowed}",
        ]);
        if run_command(&mut kubectl, &review.to_string()).await? == "true" {
            allowed_verbs.push(verb);
        }
    }
    Ok(allowed_verbs)
}

pub async fn namespace_admin_writes_brokers_only_with_explicit_value() -> Result<()> {
    let api = ApiServer::start().await?.with_controllers()?;
    let tools = Tools::install().await?;
    let install_chart = async |flags: &str| {
        let line =
            format!("helm upgrade --install queueside charts/queueside --set registry=localhost {flags}");
        let mut helm = tools.create_shell_command(&line);
        helm.env("KUBECONFIG", api.kubeconfig())
            .env("KUBECACHEDIR", api.kubeconfig().with_file_name("helm-cache"));
        run_command(&mut helm, "").await
    };
    // Each user has the name of its role.
    for role in ["admin", "edit", "queueside-broker-admin"] {
        api.kubectl()
            .run(&[
                "create",
                "rolebinding",
                role,
                "--clusterrole",
                role,
                "--user",
                role,
            ])
            .await?;
    }

    install_chart("").await?;
    wait_until_equal(WRITE_VERBS.to_vec(), || list_write_verbs(&api, "admin", "queues")).await?;
    assert_eq!(
        list_write_verbs(&api, "queueside-broker-admin", "brokers").await?,
        WRITE_VERBS
    );
    for user in ["admin", "edit"] {
        assert_eq!(list_write_verbs(&api, user, "brokers").await?, [""; 0], "{user}");
    }

    install_chart("--set rbac.namespaceAdminsManageBrokers=true").await?;
    wait_until_equal(WRITE_VERBS.to_vec(), || {
        list_write_verbs(&api, "admin", "brokers")
    })
    .await?;
    assert_eq!(list_write_verbs(&api, "edit", "brokers").await?, [""; 0]);

    // An installation that had the permission, as every installation of 0.1.0 did, loses it on upgrade.
    install_chart("--reset-values").await?;
    wait_until_equal(Vec::new(), || list_write_verbs(&api, "admin", "brokers")).await?;
    Ok(())
}
