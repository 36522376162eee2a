// The graph: its picture, and what a click on a node or an edge shows.

// The first of `data.graphs` draws each group as one node, and the last has a node for each.
let grouped = true;
const graph = () => data.graphs.at(grouped ? 0 : -1);
const inGraphs = (kind, name) =>
  [graph(), ...data.graphs].flatMap((one) => one[kind]).find((item) => item.name === name);

function drawGraph() {
  const { summary, nodes } = graph();
  const boxes = nodes.map((node) => choosable("node", node, () => choose("node", node.name)));
  drawPicture(byId("graph"), graph(), summary, "edge", (name) => choose("edge", name), boxes);
  byId("grouping").firstChild.checked = grouped;
  fill(byId("grouping").lastChild, data.grouping);
}

// A choice names members, so it marks the node that holds them whether or not groups are drawn.
const markedNodes = () =>
  graph().nodes.filter(({ name, members }) =>
    [{ name }, ...members].some((member) => panel?.nodes?.(member.name)),
  );

function highlightGraph() {
  const { edges, nodes } = graph();
  const marked = markedNodes().map((node) => node.name);
  const touches = (edge) => marked.includes(edge.sender) || marked.includes(edge.receiver);
  const lit = edges.filter(panel?.edges ?? touches);
  const ends = [...marked, ...lit.flatMap((edge) => [edge.sender, edge.receiver])];
  highlight(".edge", (n) => lit.includes(edges[n]));
  highlight(".node", (n) => ends.includes(nodes[n].name), 0.45);
  mark(".node", (n) => marked.includes(nodes[n].name));
}

// What the graph lights up, which may be a whole group where one head was chosen.
function litInGraph() {
  const names = markedNodes().map((node) => node.name);
  return names.length ? `${names.join("; ")}, with the edges in and out` : panel.words;
}

// `rest` is a value and its words, and makes the list add up.
function listed(title, kind, items, words, rest) {
  const entry = (item) =>
    line(link(() => choose(kind, item.name), number(item.value), word(words(item))));
  const lines = firstFew(items, entry, MOST_LISTED);
  if (rest && signed(rest[0]) !== signed(0)) lines.push(restLine(...rest));
  return lines.length ? [element("h2", {}, title), ...lines] : [];
}

function membersOf(node) {
  const overlap = [node.value - total(node.members), "for paths that are in several of these rows"];
  return [
    ...listed("Its members", "node", node.members, (one) => one.name, overlap),
    quiet(
      "A group is not the sum of its members. A path through two of them is in both of their rows, but counts once in the group.",
    ),
  ];
}

function nodePanel(name) {
  const node = inGraphs("nodes", name);
  const { edges } = data.graphs.find((one) => one.nodes.includes(node));
  const members = node.members.map((member) => member.name);
  const [only] = members.length === 1 ? members[0].split("@") : [];
  const byPort = (edge) => (edge.port ? `, by the ${data.ports[edge.port]}` : "");
  const ways = (title, end, otherEnd, rest) =>
    listed(
      title,
      "edge",
      edges.filter((edge) => edge[end] === name),
      (edge) => edge[otherEnd] + byPort(edge),
      rest,
    );
  const isMember = (step) => members.includes(`${wholeUnit(step)}@${step.position}`);
  const others = node.starts ? "paths that start here, and any other ways" : "all other ways";
  return {
    words: `paths through ${name}`,
    paths: (path) => path.nodes.some(isMember),
    stops: isMember,
    nodes: (member) => member === name || members.includes(member),
    body: [
      patternSum(node.value, name, node.pattern),
      element("p", { class: "sentence" }, word(node.sentence)),
      ...(members.length > 1 ? membersOf(node) : []),
      ...ways("Its ways in", "receiver", "sender", [node.others[0] + node.starts, others]),
      ...ways("Its ways out", "sender", "receiver", [node.others[1], "all other ways"]),
      ...(only in data.through ? aboutUnit(only, node.position) : []),
      only === "input" && node.position <= data.position && tokenActions(node.position),
    ],
  };
}

function edgePanel(name) {
  const { sender, receiver, port, value, pattern } = inGraphs("edges", name);
  const ends = [sender, receiver].map((end) => inGraphs("nodes", end));
  const into = port ? `the ${data.ports[port]} of ${receiver}` : receiver;
  return {
    words: name,
    edges: (edge) => edge.name === name,
    body: [
      patternSum(value, name, pattern),
      line(word(`The sum of all paths that go from ${sender} to ${into}, with no step between.`)),
      ...listed("Its ends", "node", ends, (node) => node.name),
    ],
  };
}
