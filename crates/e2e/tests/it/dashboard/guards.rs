//! Who may see and do what.

use super::{MARKUP, login_link};
use crate::support::assert_mentions;
use crate::support::cluster::Cluster;
use crate::support::http::{self, Reply};
use crate::support::objects::*;

const PAGES: [&str; 8] = [
    "/",
    "/nodes",
    "/nodes?group=note",
    "/nodes/a",
    "/queues",
    "/queues/default",
    "/pods",
    "/usage.csv",
];

fn post(cluster: &Cluster, header: (&str, &str), path: &str, form: &str) -> Reply {
    cluster.request(
        &format!("POST {path}"),
        &[header, ("content-type", "application/x-www-form-urlencoded")],
        form,
    )
}

fn field(page: &str, name: &str) -> String {
    let after = page.split_once(&format!("name=\"{name}\" value=\"")).unwrap().1;
    after.split('"').next().unwrap().to_owned()
}

#[test]
fn a_session_begins_with_a_link_guards_its_forms_and_ends_with_its_token() {
    let cluster = Cluster::start();
    cluster.apply(&[node("a", "gpu: 2")]);
    for path in PAGES {
        assert_eq!(cluster.request(&format!("GET {path}"), &[], "").status, 401, "{path}");
    }
    let token = cluster.token("ada --role administrator");
    let link = login_link(&cluster, &token);
    let entered = http::get(&link).unwrap();
    assert_mentions(entered.header("set-cookie"), &["HttpOnly", "SameSite"]);
    assert!(!link.contains(&token) && !entered.header("set-cookie").contains(&token));
    assert_eq!(http::get(&link).unwrap().status, 401);

    let cookie = ("cookie", entered.header("set-cookie").split(';').next().unwrap());
    let page = cluster.request("GET /nodes/a", &[cookie], "");
    assert_mentions(
        page.header("content-security-policy"),
        &["default-src 'none'", "script-src 'self';"],
    );
    let is_cordoned = || cluster.get("nodes")[0]["spec"]["unschedulable"] == true;
    for form in ["", "csrf=0123"] {
        assert_eq!(post(&cluster, cookie, "/nodes/a/cordon", form).status, 403);
    }
    assert_eq!(cluster.request("POST /v1/sign-in-links", &[cookie], "").status, 401);
    assert!(!is_cordoned());
    let form = format!("csrf={}", field(&page.body, "csrf"));
    assert_eq!(post(&cluster, cookie, "/nodes/a/cordon", &form).status, 303);
    assert!(is_cordoned());

    let form = format!("token={token}&next=//elsewhere.example");
    assert_eq!(post(&cluster, ("sec-fetch-site", "cross-site"), "/login", &form).status, 403);
    assert_eq!(
        post(&cluster, ("sec-fetch-site", "same-origin"), "/login", &form).header("location"),
        "/"
    );

    cluster.run("token revoke ada").ok();
    crate::support::eventually("the session ends", || {
        (cluster.request("GET /", &[cookie], "").status == 401).then_some(())
    });
}

#[test]
fn pages_show_and_allow_only_what_the_api_would() {
    let cluster = Cluster::start();
    let in_namespace = |name, namespace: &str| {
        pod(name, "gpu: 1").with(serde_json::json!({"metadata": {"namespace": namespace}}))
    };
    cluster.apply(&[
        node("a", "gpu: 1").annotate("note", MARKUP),
        in_namespace("hidden-running", "covert"),
    ]);
    cluster.until_running(&["hidden-running"]);
    cluster.apply(&[
        in_namespace("hidden-waiting", "covert"),
        in_namespace("own", "lab").annotate("note", MARKUP),
    ]);
    cluster.settled();
    let user = cluster.token("una --role user --namespace lab");
    let viewer = cluster.token("vera --role viewer");
    let get = |token: &str, path: &str| cluster.request_as(token, &format!("GET {path}"), "");
    let card = format!(
        "/nodes/a/cards/{}",
        cluster.pods().devices("hidden-running")[0]["id"].as_str().unwrap()
    );
    for (path, word) in [
        ("/pods/lab/own", "hidden-running"),
        ("/queues/default", "hidden-waiting"),
        (&card, "hidden-running"),
        ("/usage.csv", "covert"),
    ] {
        crate::support::eventually(&format!("{path} names {word}"), || {
            get(&viewer, path).body.contains(word).then_some(())
        });
    }
    crate::support::eventually("the user has an explanation", || {
        get(&user, "/pods/lab/own").body.contains("is held by").then_some(())
    });
    for path in PAGES.into_iter().chain([
        "/pods/lab/own",
        "/pods?q=%3Cscript%3Ealert",
        "/nodes?q=%22%3E%3Cimg+",
        &card,
    ]) {
        let page = get(&user, path);
        assert_eq!(page.status, 200, "{path}: {}", page.body);
        for word in ["hidden-", "covert", "<img ", "<script>"] {
            assert!(!page.body.contains(word), "{path} has {word}:\n{}", page.body);
        }
    }
    for (path, status) in [
        ("/pods/covert/hidden-running", 403),
        ("/pods?namespace=covert", 403),
        ("/pods/lab/none", 404),
        ("/nodes/none", 404),
        ("/pods?q=%00", 400),
    ] {
        assert_eq!(get(&user, path).status, status, "{path}");
    }
    let uid = format!("uid={}", field(&get(&user, "/pods/lab/own/delete").body, "uid"));
    for (token, path, form, status) in [
        (&user, "/nodes/a/drain", "", 403),
        (&user, "/queues/default/pause", "", 403),
        (&user, "/pods/covert/hidden-running/delete", "", 403),
        (&viewer, "/pods/lab/own/delete", &uid, 403),
        (&viewer, "/submit", "manifest=a", 403),
        (&user, "/submit", "manifest=kind:+%5B", 422),
        (&user, "/pods/lab/own/delete", "uid=earlier", 409),
        (&user, "/pods/lab/own/delete", &uid, 303),
    ] {
        let response = post(&cluster, ("authorization", &format!("Bearer {token}")), path, form);
        assert_eq!(response.status, status, "{path}: {}", response.body);
    }
    assert_eq!(cluster.pods().0.len(), 2);
}
