use std::{fs, process::Command};

use serde_json::{Value, json};

use super::*;

const HOSTILE: &str = "z</text><img src=x>\"&<script>";

/// 200 services in tiers, some of which call backwards, with one denial in 25.
fn page() -> String {
    let end = |number: usize| {
        let group = match number {
            199 => HOSTILE.into(),
            198 => format!("long/{}", "name-".repeat(40)),
            _ => format!("team-{}/service-{number}", number % 9),
        };
        json!({ "address": "10.0.0.1", "workload": { "name": "replica", "group": group }, "is_node": false })
    };
    let mut random = fastrand::Rng::with_seed(1);
    let pairs = (3..200)
        .map(|to| (to / 3 - 1, to))
        .chain((0..300).map(|_| (random.usize(3..200), random.usize(3..200))));
    let flows = pairs.enumerate().map(|(index, (from, to))| {
        let (outcome, reason) = if index % 25 == 0 { ("denied", Some(HOSTILE)) } else { ("forwarded", None) };
        json!({ "node": "n", "first": 0, "last": 0, "count": 3, "client": end(from), "destination": end(to),
                "protocol": "tcp", "port": 80, "outcome": outcome, "reason": reason })
    });
    let flows: Vec<Flow> = serde_json::from_value(flows.collect()).unwrap();
    render(&flows, Timestamp(0), &[HOSTILE.into()])
}

#[test]
fn names_are_escaped() {
    let page = page();
    assert!(
        page.contains("z&lt;/text&gt;&lt;img src=x&gt;&quot;&amp;")
            && !page.contains("<img")
            && !page.contains("<script")
    );
    assert!(render(&[], Timestamp(0), &[]).contains("Nothing was denied"));
}

/// Loads the page in a frame, measures it, selects a box, and measures it again.
const HARNESS: &str = r##"<iframe src="map.html" width="1600" height="1000"></iframe><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const style = element => frames[0].getComputedStyle(element), box = element => element.getBoundingClientRect();
  const boxes = all("svg rect").map(box), bright = selector => all(selector).filter(found => style(found).opacity == 1).length;
  const panels = () => all("section").filter(panel => style(panel).display != "none").map(panel => panel.innerText);
  const result = {
    boxes: boxes.length,
    overlapping: boxes.filter((a, i) => boxes.some((b, j) => i < j && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)).length,
    cut: all("svg text").filter((label, i) => box(label).right > boxes[i].right || box(label).height < 11).length,
    size: [box(all("svg")[0]).width, box(all("svg")[0]).height],
    red: all("svg > path").filter(edge => style(edge).stroke == "rgb(215, 25, 28)").length,
    injected: all("img, script").length,
    labels: all("svg text").map(label => label.textContent),
    panelsBefore: panels(),
  };
  frames[0].location.hash = all("svg a").at(-1).getAttribute("href");
  setTimeout(() => {
    Object.assign(result, {brightBoxes: bright("svg > a"), brightEdges: bright("svg > path"), panels: panels()});
    document.body.textContent = "RESULT " + btoa(encodeURIComponent(JSON.stringify(result))) + " END";
  }, 200);
};
</script>"##;

/// Set `SELVEDGE_TEST_PAGE=FILE` to save the page for inspection.
#[test]
#[ignore = "needs chromium; scripts/test --full runs it"]
fn a_map_of_200_services_is_readable_in_a_browser() {
    use base64::Engine;

    let directory = tempfile::tempdir().unwrap();
    for path in std::env::var_os("SELVEDGE_TEST_PAGE")
        .map(Into::into)
        .into_iter()
        .chain([directory.path().join("map.html")])
    {
        fs::write(path, page()).unwrap();
    }
    fs::write(directory.path().join("harness.html"), HARNESS).unwrap();
    // The browser gets a network namespace without a way out. It is root in there, and so cannot have its own sandbox.
    let output = Command::new("unshare")
        .args([
            "--map-root-user",
            "--net",
            "timeout",
            "120",
            "chromium",
            "--no-sandbox",
            "--headless",
            "--disable-gpu",
        ])
        .args([
            "--user-data-dir=profile",
            "--allow-file-access-from-files",
            "--virtual-time-budget=5000",
            "--dump-dom",
        ])
        .arg(format!("file://{}/harness.html", directory.path().display()))
        .current_dir(&directory)
        .output()
        .unwrap();
    let dom = String::from_utf8_lossy(&output.stdout);
    let encoded = dom
        .split_once("<body>RESULT ")
        .and_then(|(_, rest)| rest.split(' ').next())
        .unwrap_or_else(|| panic!("{output:?}"));
    let decoded = base64::engine::general_purpose::STANDARD.decode(encoded).unwrap();
    let mut result: Value =
        serde_json::from_slice(&Vec::from_iter(percent_encoding::percent_decode(&decoded))).unwrap();

    assert!(result["labels"].take().as_array().unwrap().contains(&HOSTILE.into()));
    let number = |key: &str| result[key].as_u64().unwrap();
    assert_eq!(
        ["boxes", "overlapping", "cut", "red", "injected"].map(number),
        [200, 0, 0, 20, 0],
        "{result}"
    );
    assert!(
        result["size"][0].as_f64() < Some(2560.0) && result["size"][1].as_f64() < Some(1440.0),
        "{result}"
    );
    assert!((2..10).contains(&number("brightBoxes")) && (1..10).contains(&number("brightEdges")), "{result}");
    assert!(result["panelsBefore"] == json!([]) && result["panels"][1].is_null(), "{result}");
    assert!(result["panels"][0].as_str().unwrap().contains(HOSTILE), "{result}");
}
