// The graph: its picture, and what a click on a node or an edge shows.

const EDGES_LISTED = 5;

// The first of `data.graphs` draws alike heads as one, and the last has a node for each.
let grouped = true;
const graph = () => data.graphs.at(grouped ? 0 : -1);
const inGraphs = (kind, name) =>
  [graph(), ...data.graphs].flatMap((one) => one[kind]).find((item) => item.name === name);

function drawGraph() {
  const { summary, nodes } = graph();
  const boxes = nodes.map((node) => choosable("node", node, () => choose("node", node.name)));
  drawPicture(byId("graph"), graph(), summary, "edge", (name) => choose("edge", name), rove(boxes));
  byId("grouping").firstChild.checked = grouped;
}

function highlightGraph(isLit) {
  const { edges, nodes } = graph();
  const ends = edges
    .filter((edge) => isLit?.(edge))
    .flatMap((edge) => [edge.sender, edge.receiver]);
  highlight(".edge", (n) => isLit?.(edges[n]));
  highlight(".node", (n) => ends.includes(nodes[n].name), 0.45);
}

// A test of edges: whether either end is, or holds, a unit whose name with its position passes.
function touching(isMember) {
  const holds = (name) => inGraphs("nodes", name).members.some((member) => isMember(member.name));
  return (edge) => holds(edge.sender) || holds(edge.receiver);
}

function listed(title, kind, items, words) {
  const entry = (item) =>
    line(link(() => choose(kind, item.name), number(item.value), word(words(item))));
  return items.length ? [element("h2", {}, title), ...items.map(entry)] : [];
}

// A group has no pattern, as a path may enter it twice.
function titleOf(value, words, pattern) {
  return pattern
    ? patternSum(value, words, pattern)
    : element("h2", {}, number(value), word(words));
}

function nodePanel(name) {
  const node = inGraphs("nodes", name);
  const { edges } = data.graphs.find((one) => one.nodes.includes(node));
  const largest = (end) => edges.filter((edge) => edge[end] === name).slice(0, EDGES_LISTED);
  const members = node.members.map((member) => member.name);
  const [unit] = name.split("@");
  const isDrawn = graph().nodes.includes(node);
  const byPort = (edge) => (edge.port ? `, by the ${data.ports[edge.port]}` : "");
  return {
    words: name,
    paths: (path) =>
      path.nodes.some((step) => members.includes(`${wholeUnit(step)}@${step.position}`)),
    edges: isDrawn
      ? (edge) => edge.sender === name || edge.receiver === name
      : touching((member) => members.includes(member)),
    body: [
      titleOf(node.value, name, node.pattern),
      element("p", { class: "sentence" }, word(node.sentence)),
      ...(members.length > 1 ? listed("Its members", "node", node.members, (one) => one.name) : []),
      ...listed(
        "Edges drawn into it",
        "edge",
        largest("receiver"),
        (edge) => edge.sender + byPort(edge),
      ),
      ...listed(
        "Edges drawn out of it",
        "edge",
        largest("sender"),
        (edge) => edge.receiver + byPort(edge),
      ),
      ...(unit in data.through ? aboutUnit(unit, node.position) : []),
      unit === "input" && node.position <= data.position && tokenActions(node.position),
    ],
  };
}

function edgePanel(name) {
  const { sender, receiver, port, value } = inGraphs("edges", name);
  const [from, to] = [sender, receiver].map((end) => inGraphs("nodes", end));
  const step = port ? receiver.replace("@", `:${port}@`) : receiver;
  const onward = receiver === "target" ? "" : ` > ${step} > ...`;
  const isKnown = from.pattern && (receiver === "target" || to.pattern);
  const pattern = isKnown && from.pattern.replace(/ > \.\.\.(?=$| and )/, onward);
  const into = port ? `the ${data.ports[port]} of ${receiver}` : receiver;
  return {
    words: name,
    edges: (edge) => edge.name === name,
    body: [
      titleOf(value, name, pattern),
      line(word(`The sum of all paths that go from ${sender} to ${into}, with no step between.`)),
      ...listed("Its ends", "node", [from, to], (node) => node.name),
    ],
  };
}
