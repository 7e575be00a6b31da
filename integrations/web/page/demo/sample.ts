// A long text for the demo to begin with: an invented logbook with one day that stands out.

const SKIES = ["clear", "overcast", "hazy", "full of low cloud", "streaked with high cloud"];
const WINDS = ["north", "south-west", "east", "west", "south", "north-east", "north-west"];
const CHORES = [
  "We polished the lens and trimmed the wick.",
  "We painted the rail of the gallery.",
  "We mended the nets and dried them on the rocks.",
  "We carried coal up from the landing.",
  "We oiled the clockwork that turns the lamp.",
  "We dug over the potato bed behind the wall.",
];
const EVENT =
  "The supply boat came at noon. Its captain, Marta Quill, brought us a parrot. The parrot's name is Biscuit.";

export const QUESTION = "What is the name of the parrot?";

export const TEXT = Array.from({ length: 90 }, (_, day) => {
  const weather = `The sky was ${SKIES[day % SKIES.length]}, and the wind blew from the ${WINDS[day % WINDS.length]}.`;
  return `Day ${day + 1} at the lighthouse. ${weather} ${day === 40 ? EVENT : CHORES[day % CHORES.length]}`;
}).join("\n");
